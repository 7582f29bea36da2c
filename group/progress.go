package group

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Waiters read the messages themselves, which spares each a hand-off. A
// goroutine takes over whenever nobody has polled for standBy.
const standBy = time.Millisecond

// eagerness is how long a waiter polls. With few cores the copy needs them more.
var eagerness = max(spin.Spare(2*time.Millisecond), 2*spin.Brief)

// Wait returns when the operation has ended. If ctx ends first, or Config.Timeout
// passes when it has no deadline, the group fails.
func (op *Op) Wait(ctx context.Context) error {
	g, eagerness := op.group, eagerness
	if op.data.Kind == memreg.DRAM && op.size >= 32<<20 {
		eagerness = 0 // polling would slow the copy by more than parking does
	}
	if op.ended.Load() || spin.Insist(eagerness, func() bool { return g.poll(op) || ctx.Err() != nil }) && op.ended.Load() {
		return op.err
	}
	g.polled.Store(false)
	select {
	case g.wake <- struct{}{}:
	default:
	}
	ctx, cancel := g.bounded(ctx)
	defer cancel()
	select {
	case <-op.done:
	case <-ctx.Done():
		g.mu.Lock()
		defer g.mu.Unlock()
		if !op.ended.Load() {
			g.fail(op.rank, expired(ctx, "rank %d gave up waiting for it", g.rank))
		}
	}
	return op.err
}

// Wait waits for all of ops, and returns the first error.
func Wait(ctx context.Context, ops ...*Op) (first error) {
	for _, op := range ops {
		if err := op.Wait(ctx); first == nil {
			first = err
		}
	}
	return first
}

func (g *Group) poll(op *Op) (ended bool) {
	if !g.polled.Load() {
		g.polled.Store(true)
	}
	if g.pump.TryLock() {
		g.handle(g.agent.GetNotifs()...)
		g.pump.Unlock()
	} else if interrupt := g.interrupt.Swap(nil); interrupt != nil {
		(*interrupt)()
	}
	return op.ended.Load()
}

func (g *Group) background() {
	for g.ctx.Err() == nil {
		if g.polled.Swap(false) {
			g.setWatching(false)
			select {
			case <-g.wake:
			case <-time.After(standBy):
			}
			continue
		}
		ctx, cancel := context.WithCancel(g.ctx)
		g.interrupt.Store(&cancel)
		g.setWatching(true)
		g.pump.Lock()
		if note, err := g.agent.WaitNotif(ctx); err == nil { // watchPeers sees to the dead
			g.handle(note)
		}
		g.pump.Unlock()
		cancel()
	}
}

func (g *Group) setWatching(on bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unwatched = !on
	g.land()
}

// land settles the sends whose request has ended. It needs g.mu.
func (g *Group) land() {
	for i := 0; i < len(g.flying); {
		op := g.flying[i]
		if state, err := g.agent.GetXferStatus(op.request); state != xfer.InProgress {
			g.flying = slices.Delete(g.flying, i, i+1)
			_ = g.agent.ReleaseXferReq(op.request) // it has ended
			g.settle(op, err)
			continue
		}
		if i++; !op.watched && !g.unwatched {
			op.watched = true
			go func(done <-chan struct{}) {
				<-done
				g.handle()
			}(op.request.Done())
		}
	}
}

// watchPeers reports a death through our own inbox, behind all that the rank had sent.
func (g *Group) watchPeers() {
	for event, err := g.agent.WaitEvent(g.ctx); err == nil; event, err = g.agent.WaitEvent(g.ctx) {
		if rank, member := g.ranks[event.Peer]; member && event.Err != nil {
			g.running.Go(func() {
				if event.Orderly || event.Kind == xfer.NotifsLost || errors.Is(event.Err, xfer.ErrTimeout) || g.agent.MakeConnection(g.ctx, event.Peer) != nil {
					_ = g.agent.GenNotif(g.names[g.rank], control{Down: true, Left: event.Orderly, Failure: newFailure(rank, event.Err)}.encode()) // unless we are closing
				}
			})
		}
	}
}

func (g *Group) handle(notes ...xfer.Notif) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, note := range notes {
		if rank, member := g.ranks[note.From]; member && g.failure == nil {
			if err := g.receive(rank, note.Msg); err != nil {
				g.fail(rank, err)
			}
		}
	}
	g.land()
}

func (g *Group) receive(rank int, msg []byte) error {
	if len(msg) < headerSize {
		return errMalformed
	}
	number, body, from := le.Uint64(msg[1:]), msg[headerSize:], &g.peers[rank]
	switch msg[0] {
	case msgMore:
		if from.pending = append(from.pending, body...); len(from.pending) > runSize*(maxBlocks+1) {
			return errMalformed
		}
	case msgOffer, msgSignal:
		if from.pending != nil {
			body, from.pending = append(from.pending, body...), nil
		}
		g.arrive(key{rank, int(number), msg[0] == msgSignal}, body)
	case msgLanded:
		op, err := g.named(rank, number, false)
		if err == nil {
			delete(g.posted, number)
			op.end(nil)
		}
		return err
	default:
		c, err := decodeControl(msg)
		if err != nil {
			return errMalformed
		}
		return g.obey(rank, c)
	}
	return nil
}

// named finds the operation that a message from rank refers to.
func (g *Group) named(rank int, id uint64, send bool) (*Op, error) {
	if op := g.posted[id]; op != nil && op.rank == rank && op.asked == send {
		return op, nil
	}
	return nil, errMalformed
}

func (g *Group) obey(rank int, c control) error {
	switch {
	case c.Failure != nil && (c.Failure.Rank < 0 || c.Down && c.Failure.Rank >= g.Size()):
		return errMalformed
	case c.Failure != nil && !c.Down:
		g.end(&RankError{c.Failure.Rank, c.Failure})
	case c.Failure != nil && c.Left:
		g.peers[c.Failure.Rank].left = true
		g.missLeaver(c.Failure.Rank)
	case c.Failure != nil:
		g.fail(c.Failure.Rank, c.Failure)
	case c.Ask != 0:
		op, err := g.named(rank, c.Ask, false)
		if err != nil {
			return err
		}
		g.describe(op, c.Retry)
	case c.Blob != nil:
		if _, err := g.agent.LoadRemoteMD(c.Blob); err != nil {
			return err
		}
	case c.Retry != 0:
		op, err := g.named(rank, c.Retry, true)
		if err != nil {
			return err
		}
		delete(g.posted, c.Retry)
		g.write(op)
	}
	return nil
}

// describe sends the metadata of a receive's memory, in parts that fit a notification.
func (g *Group) describe(op *Op, retry uint64) {
	list, _ := pair(op.data, op.data)
	for descs := range slices.Chunk(list.Descs, 512) {
		blob, err := g.agent.GetLocalPartialMD(memreg.List{Kind: list.Kind, Descs: descs})
		if err != nil {
			g.fail(g.rank, err)
			return
		}
		g.tell(op.rank, control{Blob: blob}.encode())
	}
	g.tell(op.rank, control{Retry: retry}.encode())
}

// missLeaver fails the group if anything is waiting for a rank that has left.
func (g *Group) missLeaver(rank int) {
	for op := range g.waiting {
		if op.rank == rank {
			g.fail(rank, xfer.Errorf(xfer.ErrPeerDown, "it has left the group"))
			return
		}
	}
}
