package peer

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/xfer"
)

// A fence is a moment on the owner's clock, kept under a name, so it covers every
// run of that name, known or not. Each posting has a stamp on the same clock, and
// may touch the owner's memory only if that is not before the fence. The owner
// checks that for the copies that it makes. For direct access the poster does: it
// learns of a fence with any message, so at the latest with its first lease.

// maxFences bounds each of the two generations of names that are kept.
const maxFences = 1 << 14

// fences is the owner's side.
type fences struct {
	mu    sync.Mutex
	start time.Time
	last  backend.Stamp
	// A name in neither generation counts as fenced at floor, the latest fence that
	// has been forgotten. That errs on the safe side, and only for a request older still.
	recent, older    map[string]backend.Stamp
	olderUpTo, floor backend.Stamp
	sessions         map[string][]*Session // by name, until the peer has let go of our memory
}

// now never returns the same reading twice, or 0.
func (f *fences) now() backend.Stamp {
	f.last = max(f.last+1, backend.Stamp(time.Since(f.start)))
	return f.last
}

func (f *fences) at(name string) backend.Stamp { return max(f.recent[name], f.older[name], f.floor) }

func (f *fences) add(s *Session) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sessions == nil {
		f.sessions = map[string][]*Session{}
	}
	name := s.peer.Card.Name
	f.sessions[name] = append(f.sessions[name], s)
	s.fencedAt.Store(int64(f.at(name)))
}

func (f *fences) remove(s *Session) {
	f.mu.Lock()
	defer f.mu.Unlock()
	name := s.peer.Card.Name
	if f.sessions[name] = slices.DeleteFunc(f.sessions[name], func(other *Session) bool { return other == s }); len(f.sessions[name]) == 0 {
		delete(f.sessions, name)
	}
}

// raise fences a name, and returns its sessions, which admit no earlier posting from now on.
func (f *fences) raise(name string) []*Session {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.recent == nil || len(f.recent) == maxFences {
		f.floor, f.older, f.recent = f.olderUpTo, f.recent, map[string]backend.Stamp{}
		for at := range maps.Values(f.older) {
			f.olderUpTo = max(f.olderUpTo, at)
		}
	}
	f.recent[name] = f.now()
	for _, s := range f.sessions[name] {
		s.fencedAt.Store(int64(f.recent[name]))
	}
	return slices.Clone(f.sessions[name])
}

// stamp gives a message to the peer our clock.
func (p *Peer) stamp(m *proto.Message) *proto.Message {
	f := &p.table.fences
	f.mu.Lock()
	defer f.mu.Unlock()
	m.Clock = proto.Clock{Now: f.now(), Fence: f.at(p.Card.Name)}
	return m
}

const (
	// courtesy is how long a fence waits for a peer that it does not depend on, to
	// spare the peer's next request a false start.
	courtesy = 500 * time.Millisecond
	// margin is how long a fence lasts at least if nobody confirms it. A poster that
	// learns of it later can place it only to within the network's delay, and must
	// take what is in doubt for earlier. This keeps what is posted after the call out of that doubt.
	margin = 25 * time.Millisecond
)

// Fence returns nil once nothing that any run of the name posted before the call can touch our memory.
func (t *Table) Fence(ctx context.Context, name string) error {
	if name == "" || len(name) > xfer.MaxName {
		return xfer.Errorf(xfer.ErrInvalid, "no agent can have that name")
	}
	sessions, settled := t.fences.raise(name), time.After(margin)
	outcomes := make(chan fenceOutcome, len(sessions))
	for _, s := range sessions {
		go func() { outcomes <- s.fence(ctx) }()
	}
	held, confirmed := false, false
	for range sessions {
		outcome := <-outcomes
		held, confirmed = held || outcome == fenceHeld, confirmed || outcome == fenceConfirmed
	}
	if held {
		return xfer.Errorf(xfer.ErrHeld, "it has not confirmed: %w", context.Cause(ctx))
	} else if !confirmed {
		select {
		case <-settled:
		case <-ctx.Done():
		}
	}
	return nil
}

type fenceOutcome uint8

const (
	fenceHeld      fenceOutcome = iota // earlier requests may still touch our memory
	fenceEnforced                      // they cannot, though the peer may not know why
	fenceConfirmed                     // the peer has stopped them
)

func (s *Session) fence(ctx context.Context) fenceOutcome {
	direct := s.lessee.HoldsDirect() // a later lease comes with word of the fence
	copied, confirmed := make(chan struct{}), make(chan struct{})
	go func() {
		s.copying.Lock()
		close(copied) // the copies that were admitted before the fence have ended
		s.copying.Unlock()
		if _, err := demand(ctx, s, proto.Fence, new(proto.None)); err == nil {
			close(confirmed)
		}
	}()
	var enough <-chan time.Time
	if !direct {
		enough = time.After(courtesy)
	}
	select {
	case <-confirmed:
		return fenceConfirmed
	case <-s.lessee.Ended():
		return fenceEnforced
	case <-enough:
	case <-ctx.Done():
	}
	if direct {
		return fenceHeld
	}
	select {
	case <-copied:
	case <-ctx.Done():
		// Even a context that had ended before the call leaves a copy in progress the time to end.
		select {
		case <-copied:
		case <-time.After(margin):
			return fenceHeld
		}
	}
	return fenceEnforced
}

// observe is the poster's side. It notes the peer's clock, and interrupts the
// tickets from before a new fence. Nobody acts on a message before that is done.
func (p *Peer) observe(clock proto.Clock) {
	p.observing.Lock()
	defer p.observing.Unlock()
	p.mu.Lock()
	raised := clock.Fence > p.fencedAt
	p.seen, p.fencedAt = max(p.seen, clock.Now), max(p.fencedAt, clock.Fence)
	p.mu.Unlock()
	if raised {
		p.fencedTickets().interrupt(xfer.ErrFenced)
	}
}

// fencedTickets selects those that are bound, and may be from before the peer's fence.
func (p *Peer) fencedTickets() selection {
	return p.collect(func(t *Ticket) bool { return t.session != nil && t.stamp < p.fencedAt })
}
