package agent

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/xfer"
)

// FencePeer stops the requests that a peer has posted so far. Once it returns
// nil, none of them can touch this agent's memory, so blocks that an aborted
// request was writing can be reused. They fail with ErrFenced; later ones work.
// A peer that is disconnected learns of the fence when it next connects, and
// fails what it had posted until then.
//
// A peer that maps our memory has to confirm. If it has not when ctx ends, or
// after Config.Timeout when ctx has no deadline, the error wraps ErrHeld.
func (a *Agent) FencePeer(ctx context.Context, name string) error {
	return a.do("fence", name, func() error {
		ctx, cancel := a.bounded(ctx, a.config.Timeout)
		defer cancel()
		epochs, err := a.peers.raiseFence(name)
		if err != nil {
			return err
		}
		var wg sync.WaitGroup
		var failed atomic.Bool
		for _, s := range a.peers.sessions() {
			if s.peer.card.Name == name {
				wg.Go(func() { failed.CompareAndSwap(false, !s.fence(ctx, epochs[s.peer])) })
			}
		}
		if wg.Wait(); failed.Load() {
			return xfer.Errorf(xfer.ErrHeld, "it has not confirmed: %w", cmp.Or(context.Cause(ctx), xfer.ErrClosed))
		}
		return nil
	})
}

// raiseFence starts a new epoch for every incarnation of that name.
func (d *peers) raiseFence(name string) (map[*peer]uint32, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	epochs := map[*peer]uint32{}
	for _, p := range d.byID {
		if p.card.Name == name {
			p.mu.Lock()
			p.fence++
			epochs[p] = p.fence
			p.mu.Unlock()
		}
	}
	if len(epochs) == 0 {
		if name == "" || len(name) > xfer.MaxName {
			return nil, xfer.Errorf(xfer.ErrInvalid, "no agent can have that name")
		} else if len(d.fenced) >= maxDeparted {
			return nil, xfer.Errorf(xfer.ErrLimit, "%d unknown peers are fenced already", maxDeparted)
		}
		d.fenced[name] = true
	}
	return epochs, nil
}

// courtesy is how long a fence waits for a peer that it does not depend on, so
// that the peer's next request is not refused.
const courtesy = 500 * time.Millisecond

// fence reports whether the peer's earlier requests on this link have stopped.
func (s *session) fence(ctx context.Context, epoch uint32) bool {
	<-s.installed
	s.info.Fence(epoch)
	direct := s.holdsDirect() // a request from before the fence gets no grant after this
	confirmed := make(chan struct{})
	s.peer.agent.background.Go(func() {
		if s.demand(callFence, &call{Epoch: epoch}) == nil || s.awaitRelease() {
			close(confirmed)
		}
	})
	var enough <-chan time.Time
	if !direct {
		enough = time.After(courtesy)
	}
	select {
	case <-confirmed:
		return true
	case <-enough:
	case <-ctx.Done():
	}
	return !direct
}

// fenced aborts the requests that we posted to the peer before its fence.
func (p *peer) fenced(epoch uint32) aborted {
	p.mu.Lock()
	p.epoch = max(p.epoch, epoch)
	p.mu.Unlock()
	return p.abort(xfer.ErrFenced, func(r *Request) bool { return r.job.Epoch < epoch })
}

func (p *peer) epochs() (theirs, ours uint32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.epoch, p.fence
}
