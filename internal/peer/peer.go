package peer

import (
	"container/list"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/mail"
	"github.com/ferryxfer/ferry/internal/stats"
	"github.com/ferryxfer/ferry/internal/wait"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Peer is one run of another agent.
type Peer struct {
	Card    metadata.Card
	View    View
	Account *stats.Account

	table *Table
	box   *mail.Box

	// loading has one slot, which is taken to change View and target. An invalidation keeps it while its requests end.
	loading   chan struct{}
	target    atomic.Pointer[link.Target] // nil unless its metadata is loaded
	targetSeq uint64                      // of the metadata that target came from

	// observing is held from learning of a fence until its tickets have been interrupted.
	observing sync.Mutex

	// The table's lock guards these.
	claims   int // loads and handshakes in progress
	standing standing
	place    *list.Element // in the table's queue for that standing
	probed   time.Time

	mu      sync.Mutex
	state   state
	changed wait.Signal // of the state, or of an attempt
	session *Session    // when connected or draining
	attempt *attempt    // when dialing
	pause   *time.Timer // when waiting
	next    *handshake  // when draining, perhaps
	// gone is why nothing can be sent any more. It is set as soon as that is known, even while draining.
	gone       error
	superseded bool // another run has its name
	restarted  bool // it took its name from a run whose metadata was loaded
	wasLoaded  bool // its metadata was loaded, and the program has not invalidated it
	hadLink    bool // so a new one is worth making unasked: the peer may be unable to dial us

	accepting int    // handshakes of the peer's that we have agreed to and not yet adopted
	hello     uint64 // the highest Number that a link has had from the peer

	outage
	// deadline ends the wait of notifications that have no link.
	deadline *time.Timer
	// lostAtClose counts the notifications that were given up while closing, though the peer may be alive.
	lostAtClose int

	tickets  *Ticket
	unbound  wait.Signal   // a ticket has left its session
	seen     backend.Stamp // the latest reading of the peer's clock
	fencedAt backend.Stamp // its latest fence against us
}

// outage is what is known while a peer has no link.
type outage struct {
	failure   error // why the link went down, or the latest attempt failed
	downSince time.Time
	failures  int // attempts, and links that did not last
}

type status struct {
	connected bool
	loaded    bool
	gone      error
}

func (p *Peer) status() status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return status{p.state == connected, p.target.Load() != nil, p.gone}
}

// Err says why nothing can be sent to the peer any more, or returns nil.
func (p *Peer) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err()
}

func (p *Peer) err() error {
	switch {
	case p.table.closing.Load():
		return xfer.ErrClosed
	case p.superseded:
		return errRestarted
	}
	return p.gone
}

// IsSelf reports whether the peer is the agent itself.
func (p *Peer) IsSelf() bool { return p.Card.Incarnation == p.table.Card.Incarnation }

// InProcess reports whether the peer shares our address space.
func (p *Peer) InProcess() bool { return p.Card.Process == p.table.Card.Process }

func (p *Peer) load(md *metadata.Metadata) {
	p.loading <- struct{}{}
	defer func() { <-p.loading }()
	if retired := p.View.load(md); len(retired) > 0 {
		p.table.background.Go(func() { p.View.release(retired) })
	}
	old := p.target.Load()
	if old != nil && (md.Seq < p.targetSeq || slices.Equal(old.Addrs, md.Addrs)) {
		p.targetSeq = max(p.targetSeq, md.Seq)
		return
	}
	p.targetSeq = md.Seq
	p.target.Store(&link.Target{
		Name: p.Card.Name, ID: p.Card.Incarnation, Token: md.Token,
		SameHost: p.Card.Host == p.table.Card.Host, Socket: md.Socket, Addrs: md.Addrs,
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	p.wasLoaded = true
	p.retarget()
}

var errInvalidated = xfer.Errorf(xfer.ErrStale, "its metadata was invalidated")

// Invalidate forgets the peer's metadata, and returns once its requests have
// ended and its memory is unmapped. A link stays, since the peer may be using it.
func (p *Peer) Invalidate() {
	p.mu.Lock()
	p.wasLoaded, p.hadLink = false, p.state == connected
	p.mu.Unlock()
	p.invalidate(errInvalidated)
	p.table.review(p)
}

func (p *Peer) invalidate(cause error) {
	p.loading <- struct{}{}
	defer func() { <-p.loading }()
	p.target.Store(nil)
	retired, tickets := p.View.retireAll(), p.collect(func(*Ticket) bool { return true })
	tickets.interrupt(cause)
	tickets.wait()
	p.View.release(retired)
}

// supersede notes that another run has taken the peer's name. It reports whether the program had loaded metadata under it.
func (p *Peer) supersede() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.superseded = true
	p.changed.Broadcast()
	p.table.background.Go(func() {
		p.invalidate(errRestarted)
		p.table.review(p)
	})
	return p.wasLoaded || p.restarted
}

// Connect makes a link if there is none.
func (p *Peer) Connect(ctx context.Context) (*Session, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.connect(ctx)
}

// linked returns the session if its link is up.
func (p *Peer) linked() *Session {
	if p.state == connected && p.session.link.Context().Err() == nil {
		return p.session
	}
	return nil
}

var errNoTarget = xfer.Errorf(xfer.ErrPeerDown, "the link to it is down, and its metadata is not loaded to dial it with")

// connect needs the lock, which it releases while it waits. The failure of an
// attempt that began before the call does not count: the network may have healed since.
func (p *Peer) connect(ctx context.Context) (s *Session, err error) {
	if s, err = p.linked(), p.err(); err != nil {
		return nil, err
	} else if s != nil {
		return s, nil
	}
	limit := p.table.Timeout
	ctx, cancel := context.WithTimeoutCause(ctx, limit+limit/8, errNoAnswer) // an attempt's own error says more
	defer cancel()
	earlier, ours := p.attempt, new(attempt)
	ended := p.changed.Until(ctx, &p.mu, func() bool {
		if s, err = p.linked(), p.err(); s != nil || err != nil {
			return true
		} else if err = ours.err; err != nil {
			return true
		}
		if p.state == idle || p.state == waiting {
			if p.target.Load() == nil {
				err = errNoTarget
				return true
			}
			p.dial()
		}
		if p.attempt != nil && p.attempt != earlier {
			ours = p.attempt
		}
		return false
	})
	if errors.Is(ended, errNoAnswer) {
		ended = p.explain(ctx, ended)
	}
	if ended != nil {
		return nil, ended
	} else if err != nil {
		return nil, err
	}
	return s, nil
}
