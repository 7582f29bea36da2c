package registry

import (
	"maps"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/backend"
)

// Lessee is a peer's leases on our regions, over one control link.
//
// Before its first request to a region, a peer leases it. That proves the region
// current before a byte moves, and tells us whom to call when we drop it. A lease
// is direct if the peer can touch the memory without our help.
type Lessee struct {
	registry *Registry
	name     string
	revoke   RevokeFunc
	ended    chan struct{}

	mu     sync.Mutex
	leases map[uint64]bool // by generation: whether it is direct
	direct int             // leases that are direct, or were and whose revocation is unanswered
}

// RevokeFunc tells a peer that regions have been dropped. It returns nil once
// the peer has let go of them, and fails only if the link goes down.
type RevokeFunc func(Revocation) error

// Revocation has the fields of proto.Revocation, which explains them.
type Revocation struct {
	Gens    []uint64
	LiveAt  uint64
	Renewed bool
}

// NewLessee starts the leases of the named peer. They last until End.
func (g *Registry) NewLessee(name string, revoke RevokeFunc) *Lessee {
	l := &Lessee{registry: g, name: name, revoke: revoke, ended: make(chan struct{}), leases: map[uint64]bool{}}
	g.lesseesMu.Lock()
	defer g.lesseesMu.Unlock()
	g.lessees[l] = struct{}{}
	return l
}

func (g *Registry) allLessees() []*Lessee {
	g.lesseesMu.Lock()
	defer g.lesseesMu.Unlock()
	return slices.Collect(maps.Keys(g.lessees))
}

// Lease calls grant for the live region of a generation, and records the lease.
// It reports false if there is no such region.
func (l *Lessee) Lease(gen uint64, grant func(*backend.Region) (direct bool)) bool {
	found, err := l.registry.Lookup(nil, []uint64{gen})
	if err != nil || !found[0].Gate.Enter() {
		return false
	}
	defer found[0].Gate.Leave()
	direct := grant(&found[0].Region)
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.leases[gen] {
		if l.leases[gen] = direct; direct {
			l.direct++
		}
	}
	return true
}

// HoldsDirect reports whether the peer can touch any of our memory unaided.
func (l *Lessee) HoldsDirect() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.direct > 0
}

// End is called, once, when the link is down and the peer can no longer touch our memory.
func (l *Lessee) End() {
	g := l.registry
	g.lesseesMu.Lock()
	defer g.lesseesMu.Unlock()
	delete(g.lessees, l)
	close(l.ended)
}

// Ended is closed by End.
func (l *Lessee) Ended() <-chan struct{} { return l.ended }

func (l *Lessee) leasesAny(gens []uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.leases) > 0 && slices.ContainsFunc(gens, func(gen uint64) bool {
		_, leased := l.leases[gen]
		return leased
	})
}

// endLeases returns those of gens that the peer has leased, and how many of them are direct.
func (l *Lessee) endLeases(gens []uint64) (leased []uint64, direct int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := 0; i < len(gens) && len(l.leases) > 0; i++ {
		if isDirect, ok := l.leases[gens[i]]; ok {
			delete(l.leases, gens[i])
			if leased = append(leased, gens[i]); isDirect {
				direct++
			}
		}
	}
	return leased, direct
}

// awaitRevocation returns once the peer has let go of what endLeases returned. It
// reports false if the registry closes first.
func (l *Lessee) awaitRevocation(r Revocation, direct int) bool {
	if l.revoke(r) != nil {
		select {
		case <-l.ended:
		case <-l.registry.closed:
			return false
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.direct -= direct
	return true
}
