package relay

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

// lane is the initiator's end of one connection. One goroutine sends requests
// and another reads replies.
type lane struct {
	group   *Group
	pipe    *Pipe
	carrier Carrier
	ctx     context.Context
	kill    context.CancelCauseFunc
	wake    chan struct{}
	waiting func() // for Payload

	// The group's lock guards these. Requests answered to sent-1 are in flight.
	chunks         []chunk
	sent, answered uint64
	sending        bool // someone is working on request number sent, or writing the one before
	dead           bool
	senders        sync.WaitGroup

	encoder  encoder // these two belong to whoever is sending
	packer   packer
	unpacker packer
	replyBuf [replySize]byte
}

type chunk struct {
	task    *task
	segs    []backend.Segment
	payload Payload
}

var errIdle = errors.New("idle")

func (g *Group) addLane(conn net.Conn, carrier Carrier) {
	l := &lane{
		group: g, pipe: newPipe(conn, g.shape), carrier: carrier, wake: make(chan struct{}, 1),
		chunks: make([]chunk, g.shape.Depth), packer: packer{host: g.host}, unpacker: packer{host: g.host},
	}
	l.ctx, l.kill = context.WithCancelCause(g.peer.Context)
	context.AfterFunc(l.ctx, func() { _ = conn.Close() }) // it may be closed already
	l.waiting = l.pipe.stall.Restart
	l.waiting()
	unwatch := g.peer.Control.Watch(l.tick)
	g.queue.Lock()
	g.lanes = append(g.lanes, l)
	g.queue.Unlock()
	l.senders.Go(l.sendAll)
	g.running.Go(func() {
		l.kill(xfer.Errorf(xfer.ErrPeerDown, "a data connection broke: %w", l.receiveAll()))
		unwatch()
		l.failChunks()
		l.senders.Wait()
		carrier.Close()
	})
}

func (l *lane) idle() bool { return l.sent == l.answered && !l.sending }

func (l *lane) rouse() {
	if l.sent-l.answered < uint64(len(l.chunks)) {
		select {
		case l.wake <- struct{}{}:
		default:
		}
	}
}

// starved is how many timeouts a lane may wait while the peer's other lanes
// advance. On a congested link, TCP starves some connections for seconds.
const starved = 4

// tick closes a lane that has stalled, or that has long been idle.
func (l *lane) tick(beat backend.Heartbeat) bool {
	g := l.group
	g.queue.Lock()
	defer g.queue.Unlock()
	busy, limit := l.sent != l.answered, g.host.Timeout
	quiet, moved := l.pipe.tick(beat, busy)
	switch {
	case busy && quiet >= limit && (beat.Quiet >= limit || quiet/starved >= limit):
		l.kill(xfer.Errorf(xfer.ErrTimeout, "a data connection made no progress for %v", quiet))
	case g.queue.Len() == 0 && quiet >= idleLanes:
		l.retire()
		l.kill(errIdle)
	}
	return moved
}

func (l *lane) sendAll() {
	for {
		l.group.queue.Lock()
		if l.sendNext() {
			continue
		}
		if shape := &l.group.shape; shape.Chunk <= expressChunk { // a wake-up would cost more than the request
			spin.Until(spin.Spare(shape.Spin), func() bool { return len(l.wake) > 0 })
		}
		select {
		case <-l.wake:
		case <-l.ctx.Done():
			return
		}
	}
}

// sendNext sends one chunk if there is one for this lane. It is called with the
// group's lock held, and releases it.
func (l *lane) sendNext() bool {
	g := l.group
	var t *task
	if !l.dead && !l.sending && l.sent-l.answered < uint64(len(l.chunks)) {
		t = g.next(l)
	}
	if t == nil {
		g.queue.Unlock()
		return false
	}
	c := &l.chunks[l.sent%uint64(len(l.chunks))]
	if want := min(len(t.Rest), maxRanges(g.shape.Chunk)); cap(c.segs) < want {
		c.segs = make([]backend.Segment, 0, min(2*want, maxRanges(g.shape.Chunk)))
	}
	c.task, c.payload = t, Payload{Seq: l.sent, ForGPU: t.State.forGPU, Waiting: l.waiting}
	c.segs, c.payload.Len = t.Next(c.segs, t.State.chunk)
	t.State.started = true
	g.queue.Issue(t)
	if l.sent == l.answered {
		l.pipe.stall.Restart()
	}
	l.sending = true
	l.senders.Add(1)
	write := t.State.op == xfer.Write
	g.queue.Unlock()

	err := l.send(c, t, write)

	g.queue.Lock()
	if l.sending = false; g.queue.Waiting() > 0 {
		l.rouse() // in case this was an inline send
	}
	if err != nil {
		g.queue.Settle(t, err)
	}
	l.senders.Done()
	g.queue.Unlock()
	return true
}

// send returns an error if the chunk has not left, and is therefore the caller's to settle.
func (l *lane) send(c *chunk, t *task, write bool) error {
	var b Buffer
	var head []byte
	var err error
	if write {
		if b, err = l.carrier.Stage(l.ctx, c.payload); err == nil {
			defer l.carrier.Release(b)
		}
	}
	if err == nil {
		err = use(t, func(job *backend.Job) error {
			head = l.encoder.request(job.Plan, job.Posted, c.segs, c.payload.Len)
			if !write {
				return nil
			}
			return l.packer.move(xfer.Write, job.Plan.Local, c.segs, b)
		})
	}

	g := l.group
	g.queue.Lock()
	if err = cmp.Or(err, context.Cause(l.ctx)); err != nil {
		g.queue.Unlock()
		return err
	}
	l.sent++ // the chunk is now the receiver's
	g.queue.Unlock()

	if write {
		err = l.carrier.Send(l.pipe, head, b)
	} else {
		err = l.pipe.Send(head, nil)
	}
	if err != nil {
		l.kill(xfer.Errorf(xfer.ErrPeerDown, "a data connection broke: %w", err))
	}
	return nil
}

// use runs f unless the task has been abandoned.
func use(t *task, f func(*backend.Job) error) error {
	if !t.State.touch.Enter() {
		return xfer.ErrCanceled
	}
	defer t.State.touch.Leave()
	return f(t.Job)
}

func (l *lane) receiveAll() error {
	g := l.group
	for {
		status, result, err := readReply(l.pipe, &l.replyBuf)
		if err != nil {
			return err
		} else if status == statusWorking {
			continue
		}
		g.queue.Lock()
		expected := l.answered != l.sent
		c := &l.chunks[l.answered%uint64(len(l.chunks))]
		g.queue.Unlock()
		if !expected {
			return errors.New("a reply to no request")
		}
		t := c.task
		if result == nil && t.State.op == xfer.Read {
			b, err := l.carrier.Receive(l.ctx, l.pipe, c.payload)
			if err != nil {
				return err
			}
			result = use(t, func(job *backend.Job) error { return l.unpacker.move(xfer.Read, job.Plan.Local, c.segs, b) })
			l.carrier.Release(b)
		}
		g.queue.Lock()
		l.answered++
		c.task = nil
		g.queue.Settle(t, result)
		if g.queue.Waiting() > 0 {
			l.rouse()
		}
		g.queue.Unlock()
	}
}

// retire takes the lane out of use.
func (l *lane) retire() {
	g := l.group
	l.dead = true
	g.lanes = slices.DeleteFunc(g.lanes, func(other *lane) bool { return other == l })
	g.ready.Store(false)
}

// failChunks fails what a dead lane had in flight and, if it was the last, what is queued.
func (l *lane) failChunks() {
	g, cause := l.group, context.Cause(l.ctx)
	g.queue.Lock()
	defer g.queue.Unlock()
	l.retire()
	for ; l.answered < l.sent; l.answered++ {
		t := l.chunks[l.answered%uint64(len(l.chunks))].task
		t.Unconfirmed = t.State.op == xfer.Write
		g.queue.Settle(t, cause)
	}
	for t := g.queue.Next(); len(g.lanes) == 0 && t != nil; t = g.queue.Next() {
		if t.State.started {
			g.queue.Stop(t, cause)
		} else {
			g.queue.Stop(t, backend.ErrRouteLost)
		}
	}
	for _, other := range g.lanes {
		other.rouse()
	}
}
