package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

// session is one control link to a peer, and all that depends on it: the
// backends' connections, our mappings of the peer's memory, and its leases on ours.
type session struct {
	peer   *peer
	link   *link.Link
	number uint64

	info     backend.Peer
	conns    map[string]backend.Conn // of the backends that both sides can use
	all      []backend.Conn
	selector backend.Selector
	// users is entered by whatever uses conns: requests, the peer's calls, and its lanes.
	users gate.Gate
	lanes atomic.Int32 // that we serve

	mu sync.Mutex
	// leases holds the generations of our regions that the peer has asked about.
	// True means that it can touch that one unaided.
	leases map[uint64]bool
	direct int // leases that are true, or whose revocation is unanswered

	installed chan struct{} // closed once the session is the peer's
	idle      chan struct{} // closed when we no longer touch the peer's memory
	ended     chan struct{} // closed when released is final
	released  bool          // the peer can no longer touch ours
}

// install starts a session on l. It needs p.adopting.
func (p *peer) install(l *link.Link, number uint64, ours, theirs *greeting) {
	a := p.agent
	p.mu.Lock()
	last := p.last
	p.mu.Unlock()
	if last != nil {
		last.link.Fail(errors.New("it has made a new connection"))
		<-last.idle
	}
	s := p.newSession(l, number, theirs)
	p.box.Attach(l)

	a.peers.mu.Lock()
	a.peers.live[s] = struct{}{}
	a.peers.mu.Unlock()
	l.Start(s, a.config.Timeout, max(theirs.Timeout, minTimeout))
	p.box.Open(l)

	p.mu.Lock()
	p.session, p.last, p.epoch = s, s, max(p.epoch, theirs.Fence)
	fence := p.fence
	s.info.Fence(fence) // a later one finds the session among the live
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
	p.mu.Unlock()
	close(s.installed)
	if fence != ours.Fence { // it was raised after our greeting
		a.background.Go(func() { _ = s.demand(callFence, &call{Epoch: fence}) }) // a failure takes the link down
	}
	if p.card.Incarnation != a.id.ID {
		a.inbox.Alert(p.card.Name, nil)
		a.events.add(xfer.Event{Peer: p.card.Name, Kind: xfer.PeerUp})
	}
	a.background.Go(s.run)
}

func (p *peer) newSession(l *link.Link, number uint64, theirs *greeting) *session {
	a := p.agent
	s := &session{
		peer: p, link: l, number: number, conns: map[string]backend.Conn{}, leases: map[uint64]bool{},
		installed: make(chan struct{}), idle: make(chan struct{}), ended: make(chan struct{}),
	}
	info := &s.info
	info.Name, info.Process, info.Context, info.Control = p.card.Name, p.card.Process, l.Context(), s
	info.Plaintext = a.config.Plaintext && theirs.Plaintext
	if !l.Local() {
		info.NotLocal = a.whyNotLocal(&p.card)
	} else if cred, err := l.Conn().Credentials(); err == nil {
		info.PID = int(cred.Pid)
		info.SameProcess = p.card.Process == processID && info.PID == os.Getpid()
	}

	s.selector.Log = a.config.Logger.With("peer", p.card.Name)
	for i := range a.backends {
		b := &a.backends[i]
		conn, off := b.Connect(info), b.whyOff(&p.card, info.NotLocal)
		if s.all = append(s.all, conn); off == nil {
			s.conns[b.name] = conn
		}
		for _, route := range conn.Routes() {
			s.selector.Candidates = append(s.selector.Candidates, &backend.Candidate{Backend: b.name, Route: route, Off: off})
		}
	}
	return s
}

// down is the error for a link that has gone down, or nil.
func (s *session) down() error {
	switch cause := context.Cause(s.link.Context()); {
	case cause == nil || errors.Is(cause, xfer.ErrClosed):
		return cause
	case errors.Is(cause, link.ErrSilent):
		return fmt.Errorf("%w: %w: %w", xfer.ErrPeerDown, xfer.ErrTimeout, cause)
	case final(cause):
		return fmt.Errorf("%w: %w, so its metadata is %w", xfer.ErrPeerDown, cause, xfer.ErrStale)
	default:
		return xfer.Errorf(xfer.ErrPeerDown, "%w", cause)
	}
}

func final(cause error) bool {
	return errors.Is(cause, link.ErrExited) || errors.Is(cause, link.ErrLeft)
}

// run waits for the link to go down, and then takes the session apart.
func (s *session) run() {
	p, a := s.peer, s.peer.agent
	select {
	case <-s.link.Context().Done():
	case <-a.ctx.Done():
		s.link.Fail(xfer.ErrClosed)
	}
	cause := s.down()
	p.mu.Lock()
	if p.session, p.claims = nil, p.claims+1; final(cause) {
		p.gone = cause
	}
	p.mu.Unlock()

	s.users.Close()
	p.abort(cause, func(r *Request) bool { return r.session == s || final(cause) })
	s.users.Shut()
	p.view.unmap()
	for _, conn := range s.all {
		conn.Close()
	}
	p.box.Detach()
	if a.ctx.Err() == nil {
		s.report(cause)
	}
	close(s.idle)
	p.pursue()
	p.unclaim()

	s.released = s.link.Finish(a.lastCall, a.ctx.Err() != nil)
	if !s.released && s.holdsDirect() {
		a.memory.mu.Lock()
		a.memory.holders = append(a.memory.holders, fmt.Sprintf("peer %q", p.card.Name))
		a.memory.mu.Unlock()
	}
	close(s.ended)
	a.peers.mu.Lock()
	delete(a.peers.live, s)
	a.peers.mu.Unlock()
}

// alertAfter is how long a broken connection has to come back before WaitNotif hears of it.
const alertAfter = 500 * time.Millisecond

func (s *session) report(cause error) {
	p, a := s.peer, s.peer.agent
	err := wrap("connection", p.card.Name, cause)
	a.events.add(xfer.Event{Peer: p.card.Name, Kind: xfer.PeerDown, Err: err, Orderly: errors.Is(cause, link.ErrLeft)})
	a.passName(p)
	switch {
	case errors.Is(cause, link.ErrLeft): // an orderly exit is no news to those who wait
	case errors.Is(cause, link.ErrExited) || errors.Is(cause, link.ErrSilent):
		p.alert(err)
	default:
		a.background.Go(func() {
			ctx, cancel := context.WithTimeout(a.ctx, alertAfter)
			defer cancel()
			if p.awaitLink(ctx) != nil {
				p.alert(err)
			}
		})
	}
}

// alert makes WaitNotif return err, unless an agent of the peer's name is connected.
func (p *peer) alert(err error) {
	d := &p.agent.peers
	d.mu.RLock()
	defer d.mu.RUnlock()
	named := d.byName[p.card.Name]
	if named == nil {
		named = p
	}
	// An install withdraws the alert after it sets the session, so the lock orders the two.
	named.mu.Lock()
	defer named.mu.Unlock()
	if named.session == nil {
		p.agent.inbox.Alert(p.card.Name, err)
	}
}

// awaitRelease waits, for a link that is down, until the peer can no longer
// touch our memory. It reports false if the agent closed first.
func (s *session) awaitRelease() bool {
	<-s.ended
	return s.released
}

// Break implements backend.Control.
func (s *session) Break(cause error) { s.link.Fail(cause) }

// Message implements link.Handler.
func (s *session) Message(f link.Frame) error { return s.peer.box.Message(s.link, f) }

// Tick implements link.Handler.
func (s *session) Tick(interval time.Duration) {
	s.peer.box.Tick()
	s.info.Tick(interval)
}
