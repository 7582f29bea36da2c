package sim

import (
	"context"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/wait"
)

// The world's lock guards everything in this file.

// cable is the way from one name's host to another's.
type cable struct {
	latency time.Duration
	perByte time.Duration // 0 unless it is slow
	cuts    int           // partitions in force
	changed wait.Signal
}

// packet is some bytes, or the end of the stream.
type packet struct {
	data []byte
	end  error
	due  time.Time
}

// socket is one end of a connection. Like TCP's, its bytes wait out a partition. Writes never block.
type socket struct {
	net.Conn // for the methods that links do not call
	owner    *agent
	other    *socket
	cable    *cable // towards this end

	inbound []packet
	failure error // set once nothing more can be read
	changed wait.Signal
}

func (s *socket) Write(p []byte) (int, error) {
	w := s.owner.world
	w.mu.Lock()
	defer w.mu.Unlock()
	for part := range slices.Chunk(p, 256) {
		if s.failure == nil {
			s.other.push(packet{data: slices.Clone(part)})
		}
	}
	return len(p), nil // the reader finds out, as with a real outlet
}

func (s *socket) push(p packet) {
	if p.due = time.Now().Add(s.cable.latency); len(s.inbound) > 0 && s.inbound[len(s.inbound)-1].due.After(p.due) {
		p.due = s.inbound[len(s.inbound)-1].due
	}
	if p.due = p.due.Add(time.Duration(len(p.data)) * s.cable.perByte); s.failure == nil {
		s.inbound = append(s.inbound, p)
		s.changed.Broadcast()
	}
}

func (s *socket) Read(p []byte) (int, error) {
	w := s.owner.world
	w.mu.Lock()
	defer w.mu.Unlock()
	for {
		var event <-chan struct{}
		var due <-chan time.Time
		switch {
		case s.owner.pauses > 0:
			event = s.owner.resumed.Next()
		case s.failure != nil:
			return 0, s.failure
		case len(s.inbound) == 0:
		case s.cable.cuts > 0:
			event = s.cable.changed.Next()
		case time.Until(s.inbound[0].due) > 0:
			due = time.After(time.Until(s.inbound[0].due))
		case s.inbound[0].end != nil:
			return 0, s.inbound[0].end
		default:
			n := copy(p, s.inbound[0].data)
			if s.inbound[0].data = s.inbound[0].data[n:]; len(s.inbound[0].data) == 0 {
				s.inbound = s.inbound[1:]
			}
			return n, nil
		}
		changed := s.changed.Next()
		w.mu.Unlock()
		select {
		case <-changed:
		case <-event:
		case <-due:
		}
		w.mu.Lock()
	}
}

func (s *socket) Close() error {
	w := s.owner.world
	w.mu.Lock()
	defer w.mu.Unlock()
	s.hangUp()
	w.sockets = slices.DeleteFunc(w.sockets, func(other *socket) bool { return other == s })
	return nil
}

// hangUp closes this end. The other reads what was sent, and then meets the end.
func (s *socket) hangUp() {
	if s.failure == nil {
		s.other.push(packet{end: io.EOF})
	}
	s.fail(net.ErrClosed)
}

// fail ends reading at this end, loses what was on its way here, and does not tell the other.
func (s *socket) fail(err error) {
	if s.failure == nil {
		s.failure, s.inbound = err, nil
		s.changed.Broadcast()
	}
}

// Self implements peer.Network.
func (a *agent) Self() *link.Target {
	return &link.Target{ID: a.card.Incarnation, Token: a.card.Incarnation}
}

// Dial implements peer.Network.
func (a *agent) Dial(ctx context.Context, t *link.Target) (*link.Conn, error) {
	return a.dial(ctx, t, t.SameHost)
}

// DialTCP implements peer.Network.
func (a *agent) DialTCP(ctx context.Context, t *link.Target) (*link.Conn, error) {
	return a.dial(ctx, t, false)
}

func (a *agent) dial(ctx context.Context, t *link.Target, local bool) (*link.Conn, error) {
	w, to := a.world, a.world.places[t.Name]
	out, back := &w.cables[a.place.index][to.index], &w.cables[to.index][a.place.index]
	select {
	case <-time.After(2 * (out.latency + back.latency)):
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for {
		var blocked *wait.Signal
		switch callee := to.current; {
		case a.killed:
			return nil, net.ErrClosed
		case a.pauses > 0:
			blocked = &a.resumed
		case out.cuts > 0:
			blocked = &out.changed
		case back.cuts > 0:
			blocked = &back.changed
		case !callee.listening():
			return nil, syscall.ECONNREFUSED
		case callee.pauses > 0:
			blocked = &callee.resumed
		case callee.card.Incarnation != t.ID:
			return nil, link.ErrRestarted
		default:
			return a.connectTo(callee, out, back, local), nil
		}
		woken := false
		if err := blocked.Until(ctx, &w.mu, func() bool { defer func() { woken = true }(); return woken }); err != nil {
			return nil, err
		}
	}
}

func (a *agent) connectTo(callee *agent, out, back *cable, local bool) *link.Conn {
	w := a.world
	near, far := &socket{owner: a, cable: back}, &socket{owner: callee, cable: out}
	near.other, far.other = far, near
	w.sockets = append(w.sockets, near, far)
	ours, theirs := link.Adopt(near), link.Adopt(far)
	ours.Peer, ours.Local, theirs.Peer, theirs.Local = callee.card.Incarnation, local, a.card.Incarnation, local
	callee.accepting.Go(func() {
		ctx, cancel := context.WithTimeout(callee.ctx, w.timeout)
		defer cancel()
		callee.peers.Accept(ctx, theirs)
	})
	return ours
}
