package relay

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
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
	transfer *transfer
	segs     []xfer.Segment
	payload  Payload
}

var errIdle = errors.New("idle")

func (g *Group) addLane(conn *link.Conn, carrier Carrier) {
	l := &lane{
		group: g, pipe: newPipe(conn, g.shape), carrier: carrier, wake: make(chan struct{}, 1),
		chunks: make([]chunk, g.shape.Depth), packer: packer{host: g.host}, unpacker: packer{host: g.host},
	}
	l.ctx, l.kill = context.WithCancelCause(g.peer.Context)
	context.AfterFunc(l.ctx, conn.Close)
	l.pipe.watch.Quiet = l.quiet
	unwatch := g.peer.Watch(&l.pipe.watch)
	g.mu.Lock()
	g.lanes = append(g.lanes, l)
	g.mu.Unlock()
	l.senders.Go(l.sendAll)
	g.running.Go(func() {
		l.kill(xfer.Errorf(xfer.ErrPeerDown, "a data connection broke: %w", l.receiveAll()))
		unwatch()
		l.bury()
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

func (l *lane) quiet(d time.Duration) {
	g := l.group
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case l.sent != l.answered && d >= g.host.Timeout:
		l.kill(xfer.Errorf(xfer.ErrTimeout, "a data connection made no progress for %v", g.host.Timeout))
	case len(g.active) == 0 && d >= idleLanes:
		l.retire()
		l.kill(errIdle)
	}
}

func (l *lane) sendAll() {
	for {
		l.group.mu.Lock()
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
	var t *transfer
	if !l.dead && !l.sending && l.sent-l.answered < uint64(len(l.chunks)) {
		t = g.next(l)
	}
	if t == nil {
		g.mu.Unlock()
		return false
	}
	c := &l.chunks[l.sent%uint64(len(l.chunks))]
	if want := min(t.cursor.Left(), maxRanges(g.shape.Chunk)); cap(c.segs) < want {
		c.segs = make([]xfer.Segment, 0, min(2*want, maxRanges(g.shape.Chunk)))
	}
	c.transfer, c.payload = t, Payload{Seq: l.sent, ForGPU: t.forGPU}
	c.segs, c.payload.Len = t.cursor.Next(c.segs, t.chunk)
	t.inFlight++
	t.started = true
	if t.left -= c.payload.Len; t.left == 0 {
		g.queue = slices.Delete(g.queue, g.turn, g.turn+1)
	} else {
		g.turn++
	}
	if l.sent == l.answered {
		l.pipe.watch.Progress()
	}
	l.sending = true
	l.senders.Add(1)
	write := t.op == xfer.Write
	g.mu.Unlock()

	o := l.send(c, t, write)

	g.mu.Lock()
	if l.sending = false; len(g.queue) > 0 {
		l.rouse() // in case this was an inline send
	}
	g.mu.Unlock()
	l.senders.Done()
	o.finish()
	return true
}

func (l *lane) send(c *chunk, t *transfer, write bool) outcome {
	var b Buffer
	var head []byte
	var err error
	if write {
		if b, err = l.carrier.Stage(l.ctx, c.payload); err == nil {
			defer l.carrier.Release(b)
		}
	}
	if err == nil {
		err = t.use(func(job *backend.Job) error {
			head = l.encoder.request(job.Plan, job.Epoch, c.segs, c.payload.Len)
			if !write {
				return nil
			}
			return l.packer.move(xfer.Write, job.Plan.Local, c.segs, b)
		})
	}

	g := l.group
	g.mu.Lock()
	if err = cmp.Or(err, context.Cause(l.ctx)); err != nil {
		defer g.mu.Unlock()
		return g.settle(t, err)
	}
	l.sent++ // the chunk is now the receiver's
	g.mu.Unlock()

	if write {
		err = l.carrier.Send(l.pipe, head, b)
	} else {
		err = l.pipe.Send(head, nil)
	}
	if err != nil {
		l.kill(xfer.Errorf(xfer.ErrPeerDown, "a data connection broke: %w", err))
	}
	return outcome{}
}

// use runs f unless the transfer has been abandoned.
func (t *transfer) use(f func(*backend.Job) error) error {
	if !t.touch.Enter() {
		return xfer.ErrCanceled
	}
	defer t.touch.Leave()
	return f(t.job)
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
		g.mu.Lock()
		expected := l.answered != l.sent
		c := &l.chunks[l.answered%uint64(len(l.chunks))]
		g.mu.Unlock()
		if !expected {
			return errors.New("a reply to no request")
		}
		t := c.transfer
		if result == nil && t.op == xfer.Read {
			b, err := l.carrier.Receive(l.ctx, l.pipe, c.payload)
			if err != nil {
				return err
			}
			result = t.use(func(job *backend.Job) error { return l.unpacker.move(xfer.Read, job.Plan.Local, c.segs, b) })
			l.carrier.Release(b)
		}
		g.mu.Lock()
		l.answered++
		c.transfer = nil
		o := g.settle(t, result)
		if len(g.queue) > 0 {
			l.rouse()
		}
		g.mu.Unlock()
		o.finish()
	}
}

// retire takes the lane out of use.
func (l *lane) retire() {
	g := l.group
	l.dead = true
	g.lanes = slices.DeleteFunc(g.lanes, func(other *lane) bool { return other == l })
	g.ready.Store(false)
}

// bury fails what a dead lane had in flight and, if it was the last, what is queued.
func (l *lane) bury() {
	g, cause := l.group, context.Cause(l.ctx)
	var outcomes []outcome
	g.mu.Lock()
	l.retire()
	for ; l.answered < l.sent; l.answered++ {
		t := l.chunks[l.answered%uint64(len(l.chunks))].transfer
		t.unsure = t.op == xfer.Write
		outcomes = append(outcomes, g.settle(t, cause))
	}
	for len(g.lanes) == 0 && len(g.queue) > 0 {
		t := g.queue[0]
		if t.started {
			g.stop(t, cause)
		} else {
			g.stop(t, backend.ErrRouteLost)
		}
		outcomes = append(outcomes, g.conclude(t))
	}
	for _, other := range g.lanes {
		other.rouse()
	}
	g.mu.Unlock()
	for _, o := range outcomes {
		o.finish()
	}
}
