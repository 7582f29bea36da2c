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
// goroutine takes over whenever nobody has polled for pollGrace.
const pollGrace = time.Millisecond

// pollTime is how long a waiter polls. With few cores the copy needs them more.
var pollTime = max(spin.Spare(2*time.Millisecond), 2*spin.Brief)

// Wait returns when the operation has ended. If ctx ends first, or Config.Timeout
// passes when it has no deadline, the group fails.
func (op *Op) Wait(ctx context.Context) error {
	g, pollTime := op.group, pollTime
	if op.data.Kind == memreg.DRAM && op.size >= 32<<20 {
		pollTime = 0 // polling would slow the copy by more than parking does
	}
	if op.ended.Load() || spin.Insist(pollTime, func() bool { return g.poll(op) || ctx.Err() != nil }) && op.ended.Load() {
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
		if !op.ended.Load() {
			g.fail(op.rank, expired(ctx, "rank %d gave up waiting for it", g.rank))
		}
		g.mu.Unlock()
		<-op.done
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
	if g.readMu.TryLock() {
		g.handle(g.agent.GetNotifs()...)
		g.readMu.Unlock()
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
			case <-time.After(pollGrace):
			}
			continue
		}
		ctx, cancel := context.WithCancel(g.ctx)
		g.interrupt.Store(&cancel)
		g.setWatching(true)
		g.readMu.Lock()
		if note, err := g.agent.WaitNotif(ctx); err == nil { // watchPeers reports dead peers
			g.handle(note)
		}
		g.readMu.Unlock()
		cancel()
	}
}

func (g *Group) setWatching(on bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.unwatched = !on
	g.finishSends()
}

// finishSends finishes the sends whose request has ended. Unless waiters are
// polling, it starts a goroutine to wait for each of the others. It needs g.mu.
func (g *Group) finishSends() {
	for i := 0; i < len(g.inFlight); {
		op := g.inFlight[i]
		if state, err := g.agent.GetXferStatus(op.request); state != xfer.InProgress {
			g.inFlight = slices.Delete(g.inFlight, i, i+1)
			_ = g.agent.ReleaseXferReq(op.request) // it has ended
			g.finishSend(op, err)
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

// watchPeers reports a rank that disconnects. The report goes through our own
// inbox, so that the messages which that rank sent earlier are handled first.
func (g *Group) watchPeers() {
	for event, err := g.agent.WaitEvent(g.ctx); err == nil; event, err = g.agent.WaitEvent(g.ctx) {
		if rank, member := g.ranks[event.Peer]; member && event.Err != nil {
			g.running.Go(func() {
				if event.Orderly || event.Kind == xfer.NotifsLost || errors.Is(event.Err, xfer.ErrTimeout) || g.agent.MakeConnection(g.ctx, event.Peer) != nil {
					_ = g.agent.GenNotif(g.names[g.rank], control{Down: true, Left: event.Orderly, Failure: newFailure(rank, event.Err)}.encode()) // it fails only if we are closing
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
			if err := g.handleMessage(rank, note.Msg); err != nil {
				g.fail(rank, err)
			}
		}
	}
	g.finishSends()
}

func (g *Group) handleMessage(rank int, msg []byte) error {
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
		g.matchMessage(key{rank, int(number), msg[0] == msgSignal}, body)
	case msgLanded:
		op, err := g.findPosted(rank, number, false)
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
		return g.handleControl(rank, c)
	}
	return nil
}

// findPosted finds the operation that a message from rank refers to.
func (g *Group) findPosted(rank int, id uint64, send bool) (*Op, error) {
	if op := g.posted[id]; op != nil && op.rank == rank && op.askedForMetadata == send {
		return op, nil
	}
	return nil, errMalformed
}

func (g *Group) handleControl(rank int, c control) error {
	switch {
	case c.Failure != nil && (c.Failure.Rank < 0 || c.Down && c.Failure.Rank >= g.Size()):
		return errMalformed
	case c.Failure != nil && !c.Down:
		g.end(&RankError{c.Failure.Rank, c.Failure})
	case c.Failure != nil && c.Left:
		g.peers[c.Failure.Rank].left = true
		g.failIfWaitingFor(c.Failure.Rank)
	case c.Failure != nil:
		g.fail(c.Failure.Rank, c.Failure)
	case c.MetadataFor != 0:
		op, err := g.findPosted(rank, c.MetadataFor, false)
		if err != nil {
			return err
		}
		g.sendMetadata(op, c.Retry)
	case c.Blob != nil:
		if _, err := g.agent.LoadRemoteMD(c.Blob); err != nil {
			return err
		}
	case c.Retry != 0:
		op, err := g.findPosted(rank, c.Retry, true)
		if err != nil {
			return err
		}
		delete(g.posted, c.Retry)
		g.write(op)
	}
	return nil
}

// sendMetadata sends the metadata of a receive's memory, in parts that fit a notification.
func (g *Group) sendMetadata(op *Op, retry uint64) {
	list, _ := pair(op.data, op.data)
	for descs := range slices.Chunk(list.Descs, 512) {
		blob, err := g.agent.GetLocalPartialMD(memreg.List{Kind: list.Kind, Descs: descs})
		if err != nil {
			g.fail(g.rank, err)
			return
		}
		g.sendMessage(op.rank, control{Blob: blob}.encode())
	}
	g.sendMessage(op.rank, control{Retry: retry}.encode())
}

// failIfWaitingFor fails the group if anything is waiting for a rank that has left.
func (g *Group) failIfWaitingFor(rank int) {
	for op := range g.waiting {
		if op.rank == rank {
			g.fail(rank, xfer.Errorf(xfer.ErrPeerDown, "it has left the group"))
			return
		}
	}
}
