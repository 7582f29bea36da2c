package peer

import (
	"container/list"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/internal/event"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/mail"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/internal/stats"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Network makes authenticated connections. A link.Endpoint is the real one.
type Network interface {
	// Dial connects for a control link, and DialTCP for a lane.
	Dial(context.Context, *link.Target) (*link.Conn, error)
	DialTCP(context.Context, *link.Target) (*link.Conn, error)
	// Self is the target of the agent's own listeners, with their token.
	Self() *link.Target
}

// Config is what a Table needs of its agent.
type Config struct {
	Card      *metadata.Card
	Timeout   time.Duration
	Plaintext bool
	Log       *slog.Logger
	Network   Network
	Clock     link.Clock
	Backends  route.Backends
	Registry  *registry.Registry
}

// MinTimeout is the least Config.Timeout.
const MinTimeout = 100 * time.Millisecond

// Table is an agent's peers. A name stands for the run whose metadata was loaded
// last, or else for the newest that has connected.
type Table struct {
	Config
	Inbox  *mail.Inbox
	Events event.Queue
	Stats  stats.Ledger

	self   func() *Peer
	fences fences
	files  sharedFiles
	hellos atomic.Uint64
	// shortage is when the lack of open files was last logged, in Unix nanoseconds.
	shortage atomic.Int64

	// closing refuses new work. Then ctx ends the links, and lastCall the wait for goodbyes.
	closing             atomic.Bool
	ctx, lastCall       context.Context
	stop, stopWaiting   context.CancelFunc
	background, logging gate.Gate

	mu     sync.RWMutex
	byID   map[link.ID]*Peer
	byName map[string]*runs
	queues [present]list.List // of *Peer, by standing, oldest first
	away   atomic.Int64       // peers that are absent or presumed dead
}

// runs is the peers that share a name.
type runs struct {
	named *Peer // nil if that one has been forgotten
	all   []*Peer
}

// NewTable makes a table with no peers.
func NewTable(config Config) *Table {
	t := &Table{Config: config, Inbox: mail.NewInbox(), byID: map[link.ID]*Peer{}, byName: map[string]*runs{}}
	t.ctx, t.stop = context.WithCancel(context.Background())
	t.lastCall, t.stopWaiting = context.WithCancel(context.Background())
	t.fences.start, t.self = time.Now(), sync.OnceValue(t.addSelf)
	return t
}

func (t *Table) addSelf() *Peer {
	t.mu.Lock()
	p := t.add(t.Card)
	p.claims++ // for good
	t.mu.Unlock()
	p.target.Store(t.Network.Self())
	t.Registry.SetMirror(mirror{p})
	return p
}

// Find returns the peer that a name stands for. The agent's own name makes it its own peer.
func (t *Table) Find(name string) (*Peer, error) {
	t.mu.RLock()
	var p *Peer
	if r := t.byName[name]; r != nil {
		p = r.named
	}
	t.mu.RUnlock()
	switch {
	case p != nil:
		return p, nil
	case name == t.Card.Name:
		return t.self(), nil
	}
	return nil, xfer.Errorf(xfer.ErrUnknownPeer, "load its metadata first")
}

// FindLoaded is Find, for calls that need the peer's metadata.
func (t *Table) FindLoaded(name string) (*Peer, error) {
	p, err := t.Find(name)
	if err != nil || p.target.Load() != nil {
		return p, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.gone != nil:
		return nil, p.gone
	case p.restarted:
		return nil, errRestarted
	}
	return nil, xfer.Errorf(xfer.ErrUnknownPeer, "its metadata is not loaded")
}

var errRestarted = xfer.Errorf(xfer.ErrStale, "the peer has restarted; load its new metadata and make the request again")

func (t *Table) all() []*Peer {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Collect(maps.Values(t.byID))
}

// Load makes a peer's regions usable, and gives it its name. It does not connect.
func (t *Table) Load(md *metadata.Metadata) (*Peer, error) {
	if md.Card.Incarnation == t.Card.Incarnation {
		return t.self(), nil
	} else if md.Card.Name == t.Card.Name {
		return nil, xfer.Errorf(xfer.ErrInvalid, "it is from another agent that is also named %q", t.Card.Name)
	}
	p, err := t.claim(&md.Card, true)
	if err != nil {
		return nil, err
	}
	defer t.unclaim(p)
	p.load(md)
	return p, nil
}

// claim returns the peer for a card that came in metadata (loaded) or over a new
// connection. The table does not forget it until unclaim.
func (t *Table) claim(card *metadata.Card, loaded bool) (*Peer, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.byID[card.Incarnation]
	var named *Peer
	if r := t.byName[card.Name]; r != nil {
		named = r.named
	}
	if p != nil && p.Card.Name != card.Name {
		return nil, xfer.Errorf(xfer.ErrBadMetadata, "%q has the identity of %q", card.Name, p.Card.Name)
	} else if p != nil && p.status().gone != nil {
		return nil, p.status().gone
	}
	takesName := named == nil || named == p
	if !takesName {
		holder, older := named.status(), card.Started < named.Card.Started
		// Clocks agree only on one host; elsewhere a live link is the evidence.
		if loaded && older && holder.gone == nil && (card.Host == named.Card.Host || holder.connected) {
			return nil, xfer.Errorf(xfer.ErrStale, "it is from an earlier run of %q", card.Name)
		}
		takesName = loaded || named.yieldsTo(card)
	}
	if p == nil {
		if err := t.makeRoom(); err != nil {
			return nil, err
		}
		p = t.add(card)
	}
	p.claims++
	if t.enqueue(p, present); takesName {
		t.giveName(p)
	}
	return p, nil
}

func (t *Table) unclaim(p *Peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p.claims--
	t.reviewLocked(p)
}

func (t *Table) add(card *metadata.Card) *Peer {
	p := &Peer{Card: *card, table: t, box: mail.NewBox(t.Inbox, card.Name), Account: t.Stats.Open(card.Name), standing: present, loading: make(chan struct{}, 1)}
	r := t.byName[card.Name]
	if r == nil {
		r = new(runs)
	}
	t.byID[card.Incarnation], t.byName[card.Name], r.all = p, r, append(r.all, p)
	return p
}

// giveName makes p's name stand for p, and invalidates the run that had it.
func (t *Table) giveName(p *Peer) {
	r := t.byName[p.Card.Name]
	old := r.named
	if old == p || p.Card.Name == t.Card.Name {
		return
	}
	r.named = p
	restarted := old != nil && old.supersede()
	p.mu.Lock()
	p.superseded, p.restarted = false, restarted
	p.mu.Unlock()
}

// yieldsTo reports whether the name should pass from p to a run that has
// connected. A run whose metadata is loaded keeps it from an older one, outage or not.
func (p *Peer) yieldsTo(card *metadata.Card) bool {
	s := p.status()
	return p.claims == 0 && !s.connected && (s.gone != nil || !s.loaded || card.Started >= p.Card.Started)
}

// passName gives a name to a connected run, if the one that has it yields. It returns the run that then has it, or nil.
func (t *Table) passName(name string) *Peer {
	r := t.byName[name]
	if r == nil {
		return nil
	}
	for _, other := range r.all {
		if other != r.named && other.status().connected && (r.named == nil || r.named.yieldsTo(&other.Card)) {
			t.giveName(other)
		}
	}
	return r.named
}
