package peer

import (
	"context"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

// Holder is a request, as its peer sees it.
type Holder interface {
	// Interrupt tells the posting that was admitted with that serial number to
	// stop. It does not wait. For xfer.ErrFenced, the holder may Unbind and go on.
	Interrupt(serial uint64, cause error)
}

// Ticket is one posting's place at its peer, from Admit to Leave. Only a ticket
// that is bound to a session may use it, and the session outlasts the binding.
//
// Only the holder changes a ticket, through the peer, so it may read it without the peer's lock.
type Ticket struct {
	Holder  Holder
	serial  uint64
	session *Session
	posted  time.Duration // by spin.Now
	stamp   backend.Stamp // the peer's clock, no later than then
	suspect bool          // stamp may be from before a fence

	prev, next *Ticket
}

// Serial identifies the present admission.
func (t *Ticket) Serial() uint64 { return t.serial }

// Session is the one that the ticket is bound to, or nil.
func (t *Ticket) Session() *Session { return t.session }

// Stamp is for backend.Job's Posted.
func (t *Ticket) Stamp() backend.Stamp { return t.stamp }

// Admit starts a posting. If bind is set and the link is up, the ticket is bound at once.
func (p *Peer) Admit(t *Ticket, posted time.Duration, bind bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.err(); err != nil {
		return err
	}
	t.serial++
	if t.posted, t.stamp, t.suspect = posted, p.seen, false; bind {
		t.session = p.linked()
	}
	if t.next = p.tickets; t.next != nil {
		t.next.prev = t
	}
	p.tickets = t
	return nil
}

// Leave ends a posting, which no longer touches any memory.
func (p *Peer) Leave(t *Ticket) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.next != nil {
		t.next.prev = t.prev
	}
	if t.prev != nil {
		t.prev.next = t.next
	} else {
		p.tickets = t.next
	}
	t.prev, t.next, t.session = nil, nil, nil
	t.serial++
	p.unbound.Broadcast()
}

// Unbind confirms that a posting has stopped for a fence. Bind finds out whether it came before it.
func (p *Peer) Unbind(t *Ticket) {
	p.mu.Lock()
	defer p.mu.Unlock()
	t.session, t.suspect = nil, true
	p.unbound.Broadcast()
}

// Bind connects if it must, and binds the ticket. It fails with xfer.ErrFenced if
// the peer has fenced us since the posting.
func (p *Peer) Bind(ctx context.Context, t *Ticket) (*Session, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for t.session == nil {
		s, err := p.connect(ctx)
		if err != nil {
			return nil, err
		}
		if !t.suspect && t.stamp >= p.fencedAt {
			t.session = s
			break
		}
		p.mu.Unlock()
		stamp, err := s.stampOf(ctx, t.posted)
		p.mu.Lock()
		if err != nil {
			return nil, err
		} else if t.stamp, t.suspect = max(t.stamp, stamp), false; t.stamp < p.fencedAt {
			return nil, xfer.ErrFenced
		}
	}
	return t.session, nil
}

// drift allows for two hosts' clocks running at different rates: by one part in this many. NTP keeps each within 1 in 2,000.
const drift = 512

// stampOf returns a reading of the peer's clock that is no later than a past moment of ours.
//
// A ticket starts with the last reading that had arrived, which is safe but may be
// old. That matters only if a fence came after that reading. The peer's clock now,
// less the time since the moment, is then early only by the reply's time on its way.
func (s *Session) stampOf(ctx context.Context, moment time.Duration) (stamp backend.Stamp, _ error) {
	for range 3 {
		sent := spin.Now()
		clock, err := demand(ctx, s, proto.Ping, new(proto.None))
		if err != nil {
			return 0, err
		}
		now := spin.Now()
		stamp = max(stamp, clock.Now-backend.Stamp(now-moment+(now-moment)/drift))
		if stamp >= clock.Fence || stamp+backend.Stamp(now-sent) < clock.Fence {
			break // a quicker reply would give the same verdict
		}
	}
	return stamp, nil
}

// selection is the admissions that matched at one moment.
type selection struct {
	peer    *Peer
	match   func(*Ticket) bool
	tickets []selected
}

type selected struct {
	*Ticket
	serial uint64
}

// collect calls match with the lock held.
func (p *Peer) collect(match func(*Ticket) bool) selection {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := selection{peer: p, match: match}
	for t := p.tickets; t != nil; t = t.next {
		if match(t) {
			s.tickets = append(s.tickets, selected{t, t.serial})
		}
	}
	return s
}

func (s selection) interrupt(cause error) {
	for _, t := range s.tickets {
		t.Holder.Interrupt(t.serial, cause)
	}
}

// wait returns once each has left, or no longer matches.
func (s selection) wait() {
	p := s.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range s.tickets {
		_ = p.unbound.Until(context.Background(), &p.mu, func() bool { return t.Ticket.serial != t.serial || !s.match(t.Ticket) }) // it cannot fail
	}
}
