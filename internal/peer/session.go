package peer

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/xfer"
)

// Session is one control link to a peer, and all that depends on it: the
// backends' connections, our mappings of the peer's memory, and its leases on ours.
type Session struct {
	peer  *Peer
	link  *link.Link
	began time.Time
	// ours and theirs are the Numbers of the two Hellos.
	ours, theirs uint64
	plaintext    bool
	notLocal     error // why the backends for one host cannot be used, or nil

	conns    map[string]backend.Conn // of the backends that both sides can use
	selector route.Selector
	leased   backend.Cache[bool] // the peer's regions that we have leased
	lessee   *registry.Lessee    // its leases on ours
	// serving is entered by the peer's calls and lanes, which use conns.
	serving gate.Gate

	// copying is held for reading by each copy that we make for the peer.
	copying  sync.RWMutex
	fencedAt atomic.Int64 // a backend.Stamp: our latest fence against the peer

	mu       sync.Mutex
	lanes    map[laneKind]int // that we serve
	watchers map[*func(backend.Heartbeat) bool]struct{}
	quiet    time.Duration // since a watcher saw bytes move
}

func (p *Peer) newSession(h *handshake) *Session {
	t, l := p.table, h.link
	s := &Session{
		peer: p, link: l, began: time.Now(), ours: h.ours.Number, theirs: h.theirs.Number,
		plaintext: slices.Contains(h.ours.Features, proto.Plaintext) && slices.Contains(h.theirs.Features, proto.Plaintext),
		conns:     map[string]backend.Conn{}, lanes: map[laneKind]int{}, watchers: map[*func(backend.Heartbeat) bool]struct{}{},
	}
	s.lessee = t.Registry.NewLessee(p.Card.Name, s.revoke)
	t.fences.add(s)
	info := backend.Peer{
		Name: p.Card.Name, Process: p.Card.Process, SameHost: p.Card.Host == t.Card.Host, Plaintext: s.plaintext, Context: l.Context(),
	}
	switch {
	case l.Local():
		if cred, err := l.Conn().Credentials(); err == nil {
			info.PID = int(cred.Pid)
			info.SameProcess = p.InProcess() && info.PID == os.Getpid()
		}
	case info.SameHost:
		s.notLocal = errors.New("the peer is on this host, but runs as another user or in another network namespace; " +
			"containers can share a directory through FERRY_SOCKET_DIR")
	default:
		s.notLocal = backend.Expected("the peer is on another host")
	}
	s.selector.Log = t.Log.With("peer", p.Card.Name)
	for _, b := range t.Backends {
		switch {
		case b.Open == nil: // storage
		case b.Off != nil:
			s.selector.AddOff(b, b.Off)
		case !slices.Contains(p.Card.Backends, b.Name):
			s.selector.AddOff(b, backend.Expected("the peer does not use it"))
		case b.OneHost && s.notLocal != nil:
			s.selector.AddOff(b, s.notLocal)
		default:
			info := info
			info.Control = &control{s, b.Name}
			s.conns[b.Name] = b.Transport.Connect(&info)
			s.selector.Add(b, s.conns[b.Name].Routes())
		}
	}
	return s
}

// Err is the error for a link that has gone down, or nil.
func (s *Session) Err() error {
	switch cause := context.Cause(s.link.Context()); {
	case cause == nil || errors.Is(cause, xfer.ErrClosed):
		return cause
	case errors.Is(cause, link.ErrSilent):
		return fmt.Errorf("%w: %w: %w", xfer.ErrPeerDown, xfer.ErrTimeout, cause)
	case isFinal(cause):
		return fmt.Errorf("%w: %w, so its metadata is %w", xfer.ErrPeerDown, cause, xfer.ErrStale)
	default:
		return xfer.Errorf(xfer.ErrPeerDown, "%w", cause)
	}
}

// isFinal reports whether the cause of a link's end shows that the peer's agent has ended too.
func isFinal(cause error) bool {
	return errors.Is(cause, link.ErrExited) || errors.Is(cause, link.ErrLeft)
}

// run waits for the link to go down, and then takes the session apart.
func (s *Session) run() {
	p, t := s.peer, s.peer.table
	select {
	case <-s.link.Context().Done():
	case <-t.ctx.Done():
		s.link.Fail(xfer.ErrClosed)
	}
	cause := s.Err()
	p.mu.Lock()
	p.linkDown(cause)
	p.mu.Unlock()

	s.serving.Close()
	tickets := p.collect(func(ticket *Ticket) bool { return ticket.session == s || isFinal(cause) })
	tickets.interrupt(cause)
	tickets.wait()
	s.serving.Shut()
	p.View.unmap()
	for _, conn := range s.conns {
		conn.Close()
	}
	p.box.Detach()
	if !s.link.Local() { // access from another host has ended with the conns
		s.release()
	}
	p.mu.Lock()
	p.drained(cause)
	p.mu.Unlock()
	t.review(p)

	if s.link.Finish(t.lastCall, t.ctx.Err() != nil) && s.link.Local() {
		s.release()
	}
}

// release notes that the peer can no longer touch our memory through this session.
func (s *Session) release() {
	s.lessee.End()
	s.peer.table.fences.remove(s)
}

// Message implements link.Handler.
func (s *Session) Message(f link.Frame) error { return s.peer.box.Message(s.link, f) }

// Tick implements link.Handler.
func (s *Session) Tick(interval time.Duration) (moved bool) {
	s.peer.box.Tick()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.quiet += interval
	for watch := range s.watchers {
		moved = (*watch)(backend.Heartbeat{Interval: interval, Quiet: s.quiet}) || moved
	}
	if moved {
		s.quiet = interval // they moved up to one interval ago
	}
	return moved
}

// control implements backend.Control for one backend.
type control struct {
	session *Session
	backend string
}

func (c *control) Break(cause error) { c.session.link.Fail(cause) }

func (c *control) Watch(f func(backend.Heartbeat) bool) (stop func()) {
	s := c.session
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchers[&f] = struct{}{}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, &f)
	}
}
