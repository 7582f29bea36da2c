package agent

import (
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/mail"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// peer is one incarnation of another agent. It outlives its control links.
type peer struct {
	agent *Agent
	card  metadata.Card
	box   *mail.Box

	loading   sync.Mutex // orders loads and invalidations
	view      view
	contact   atomic.Pointer[contact] // nil unless its metadata is loaded
	restarted atomic.Bool             // it took its name from one whose metadata was loaded

	adopting sync.Mutex // held while a connection becomes the link

	// mu is taken after a request's lock.
	mu         sync.Mutex
	session    *session // nil while there is no link
	last       *session // the latest, which may be down
	changed    chan struct{}
	dialing    *attempt
	pursuing   bool
	claims     int // loads and handshakes in progress
	requests   *Request
	tallies    tallies
	gone       error // it has exited or closed
	superseded bool  // another incarnation has its name
	dropped    bool
	// epoch counts the peer's fences against us, and fence ours against it.
	epoch, fence uint32
}

// contact is how to dial a peer.
type contact struct {
	target link.Target
	socket string
	addrs  []string
}

func (p *peer) setContact(md *metadata.Metadata) {
	if p.contact.Load() == nil {
		p.contact.Store(&contact{link.Target{ID: p.card.Incarnation, Token: md.Token}, md.Socket, md.Addrs})
	}
}

// claim keeps the peer from being dropped until unclaim.
func (p *peer) claim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.claims++
}

func (p *peer) unclaim() {
	p.mu.Lock()
	p.claims--
	p.mu.Unlock()
	p.agent.peers.dropIfUnused(p)
}

// settle marks the peer as dropped if the directory no longer needs it.
func (p *peer) settle() (drop, gone bool, fence uint32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.session == nil && p.claims == 0 && !p.pursuing && (p.gone != nil || p.contact.Load() == nil) {
		p.dropped = true
	}
	return p.dropped, p.gone != nil, p.fence
}

func (p *peer) setSuperseded(superseded bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.superseded = superseded
}

func (p *peer) linked() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.session != nil
}

// failure says why nothing can be sent to the peer any more, or returns nil.
func (p *peer) failure() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.failureLocked()
}

func (p *peer) failureLocked() error {
	switch {
	case p.agent.calls.Closed():
		return xfer.ErrClosed
	case p.superseded:
		return errRestarted
	case p.gone != nil:
		return p.gone
	case p.dropped:
		return xfer.Errorf(xfer.ErrStale, "its metadata was invalidated")
	}
	return nil
}

// enlist adds r to the peer's requests in progress. It returns the epoch, and
// the session, entered, if there is one.
func (p *peer) enlist(r *Request) (*session, uint32, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.failureLocked(); err != nil {
		return nil, 0, err
	}
	if r.prev, r.next = nil, p.requests; r.next != nil {
		r.next.prev = r
	}
	p.requests = r
	if s := p.session; s != nil && s.users.Enter() {
		return s, p.epoch, nil
	}
	return nil, p.epoch, nil
}

// delist undoes enlist, and counts a success.
func (p *peer) delist(r *Request, succeeded bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if succeeded {
		p.tallies.of(r.backend()).count(r.size.bytes, r.end-r.start, r.route != nil && r.choice.Fallback())
	}
	if r.next != nil {
		r.next.prev = r.prev
	}
	if r.prev != nil {
		r.prev.next = r.next
	} else {
		p.requests = r.next
	}
	r.prev, r.next = nil, nil
}

// abort is abortAll over the peer's requests in progress.
func (p *peer) abort(cause error, match func(*Request) bool) aborted {
	var requests []*Request
	p.mu.Lock()
	for r := p.requests; r != nil; r = r.next {
		requests = append(requests, r)
	}
	p.mu.Unlock()
	return abortAll(requests, cause, match)
}

// invalidate forgets the peer's metadata. The link stays: the peer may be using it.
func (p *peer) invalidate(cause error) {
	p.loading.Lock()
	defer p.loading.Unlock()
	p.contact.Store(nil)
	retired := p.view.retireAll()
	p.abort(cause, nil).wait()
	p.view.release(retired)
}
