package agent

import (
	"maps"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/mail"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// peers is the agent's directory. A peer is one incarnation of another agent;
// a name means the one whose metadata was loaded, or else the one that connected.
// Its lock is taken before any peer's.
type peers struct {
	mu     sync.RWMutex
	byID   map[link.ID]*peer // those that may still connect
	byName map[string]*peer
	live   map[*session]struct{} // until the peer has let go of our memory
	// departed lets a dropped peer that turns out to be alive carry on where it was.
	departed      map[link.ID]remnant
	departedOrder []link.ID
	// fenced holds the names that were fenced before any peer had them.
	fenced map[string]bool
	ledger ledger
}

type remnant struct {
	received uint64
	fence    uint32
}

const maxDeparted = 1 << 16

func (d *peers) init() {
	d.byID, d.byName, d.live = map[link.ID]*peer{}, map[string]*peer{}, map[*session]struct{}{}
	d.departed, d.fenced = map[link.ID]remnant{}, map[string]bool{}
}

func (d *peers) all() []*peer {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return slices.Collect(maps.Values(d.byID))
}

func (d *peers) sessions() []*session {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return slices.Collect(maps.Keys(d.live))
}

func (d *peers) withID(id link.ID) *peer {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.byID[id]
}

// peer finds a peer by name. The agent's own name makes it its own peer.
func (a *Agent) peer(name string) (*peer, error) {
	a.peers.mu.RLock()
	p := a.peers.byName[name]
	a.peers.mu.RUnlock()
	switch {
	case p != nil:
		return p, nil
	case name == a.card.Name:
		return a.meetSelf(), nil
	}
	return nil, xfer.Errorf(xfer.ErrUnknownPeer, "load its metadata first")
}

// loadedPeer is peer, for calls that need the metadata.
func (a *Agent) loadedPeer(name string) (*peer, error) {
	p, err := a.peer(name)
	switch {
	case err != nil || p.contact.Load() != nil:
		return p, err
	case p.restarted.Load():
		return nil, errRestarted
	}
	return nil, xfer.Errorf(xfer.ErrUnknownPeer, "its metadata is not loaded")
}

var errRestarted = xfer.Errorf(xfer.ErrStale, "the peer has restarted; load its new metadata and make the request again")

func (a *Agent) meetSelf() *peer {
	m, d := &a.memory, &a.peers
	m.mu.Lock()
	defer m.mu.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	if p := d.byID[a.id.ID]; p != nil {
		return p
	}
	p := a.newPeer(&a.card)
	p.setContact(&metadata.Metadata{Token: a.id.Token, Addrs: a.dialSelf})
	m.self, d.byName[a.card.Name] = &p.view, p
	for r := range m.table.All() {
		p.view.mirror(r)
	}
	return p
}

func (a *Agent) newPeer(card *metadata.Card) *peer {
	d := &a.peers
	before := d.departed[card.Incarnation]
	p := &peer{agent: a, card: *card, fence: before.fence, box: mail.NewBox(a.inbox, card.Name, before.received)}
	if d.fenced[card.Name] {
		delete(d.fenced, card.Name)
		p.fence++
	}
	d.byID[card.Incarnation] = p
	return p
}

// meet returns the peer for a card that came in metadata (loaded) or over a new
// connection. The caller must unclaim it.
func (a *Agent) meet(card *metadata.Card, loaded bool) (*peer, error) {
	d := &a.peers
	d.mu.Lock()
	defer d.mu.Unlock()
	p, named := d.byID[card.Incarnation], d.byName[card.Name]
	if loaded && named != nil && named != p {
		// Clocks agree only on one host; elsewhere a live link is the evidence.
		if named.card.Incarnation == card.Incarnation {
			return nil, named.failure()
		} else if card.Started < named.card.Started && (card.Host == named.card.Host || named.linked()) && named.failure() == nil {
			return nil, xfer.Errorf(xfer.ErrStale, "it is from an earlier run of %q", card.Name)
		}
	}
	if p == nil {
		if len(d.byID) > xfer.MaxPeers { // one is the agent itself
			return nil, xfer.Errorf(xfer.ErrLimit, "an agent has at most %d peers", xfer.MaxPeers)
		}
		p = a.newPeer(card)
	}
	if p.card.Name != card.Name {
		return nil, xfer.Errorf(xfer.ErrBadMetadata, "%q has the identity of %q", card.Name, p.card.Name)
	}
	p.claim()
	if loaded || named == nil || !named.linked() && (named.failure() != nil || card.Started > named.card.Started) {
		a.name(p)
	}
	return p, nil
}

// name gives p its name, taking it from an earlier incarnation.
func (a *Agent) name(p *peer) {
	d := &a.peers
	old := d.byName[p.card.Name]
	if old == p || p.card.Name == a.card.Name {
		return
	}
	d.byName[p.card.Name] = p
	p.setSuperseded(false)
	if old != nil {
		old.setSuperseded(true)
		p.restarted.Store(old.contact.Load() != nil || old.restarted.Load())
		a.background.Go(func() {
			old.invalidate(errRestarted)
			d.dropIfUnused(old)
		})
	}
}

// passName hands the name of a peer whose link is down to a connected namesake.
func (a *Agent) passName(p *peer) {
	d := &a.peers
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.byName[p.card.Name] != p {
		return
	}
	for _, other := range d.byID {
		if other != p && other.card.Name == p.card.Name && other.linked() {
			a.name(other)
			return
		}
	}
}

// dropIfUnused forgets a peer that cannot connect, or that nothing refers to. A
// dead one keeps its name while its metadata is loaded, to explain itself.
func (d *peers) dropIfUnused(p *peer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	drop, gone, fence := p.settle()
	if !drop {
		return
	}
	if p.contact.Load() == nil && d.byName[p.card.Name] == p {
		delete(d.byName, p.card.Name)
	}
	id := p.card.Incarnation
	if d.byID[id] != p {
		return
	}
	delete(d.byID, id)
	p.mu.Lock()
	d.ledger.keep(p.card.Name, p.tallies...)
	p.mu.Unlock()
	if left := (remnant{p.box.Received(), fence}); !gone && left != (remnant{}) {
		if _, known := d.departed[id]; !known {
			d.departedOrder = append(d.departedOrder, id)
		}
		if d.departed[id] = left; len(d.departedOrder) > maxDeparted {
			delete(d.departed, d.departedOrder[0])
			d.departedOrder = d.departedOrder[1:]
		}
	}
}
