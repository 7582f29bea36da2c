package agent

import (
	"maps"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/xfer"
)

// Tally counts an agent's requests to one peer over one backend, since it started.
type Tally struct {
	Peer    string // empty for peers that have gone, past the first xfer.MaxPeers
	Backend string // empty for requests that ended with none chosen
	// These cover requests that succeeded.
	Requests, Bytes, Fallbacks uint64
	Time                       time.Duration
	// Latency[i] counts those that took under LatencyBound(i), and no less than the bound before. The last has no bound.
	Latency [26]uint64
	// Errors counts the others, by xfer.KindOf.
	Errors map[string]uint64
}

// LatencyBound is about a microsecond, doubled i times.
func LatencyBound(i int) time.Duration { return 1024 << i }

func (t *Tally) count(bytes uint64, d time.Duration, fallback bool) {
	t.Requests, t.Bytes, t.Time = t.Requests+1, t.Bytes+bytes, t.Time+d
	t.Latency[min(bits.Len64(uint64(d>>10)), len(t.Latency)-1)]++
	if fallback {
		t.Fallbacks++
	}
}

// tallies is one peer's, which are few enough to scan.
type tallies []*Tally

func (all *tallies) of(backend string) *Tally {
	for _, t := range *all {
		if t.Backend == backend {
			return t
		}
	}
	*all = append(*all, &Tally{Backend: backend, Errors: map[string]uint64{}})
	return (*all)[len(*all)-1]
}

// ledger holds the errors, and the successes of peers that have been dropped. A live
// peer counts its successes itself, under a lock that every request takes anyway.
type ledger struct {
	mu     sync.Mutex
	byPeer map[string]tallies
}

func (l *ledger) add(peer string, more ...*Tally) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byPeer == nil {
		l.byPeer = map[string]tallies{}
	}
	all := l.byPeer[peer]
	for _, m := range more {
		t := all.of(m.Backend)
		t.Requests, t.Bytes, t.Fallbacks, t.Time = t.Requests+m.Requests, t.Bytes+m.Bytes, t.Fallbacks+m.Fallbacks, t.Time+m.Time
		for i, n := range m.Latency {
			t.Latency[i] += n
		}
		for kind, n := range m.Errors {
			t.Errors[kind] += n
		}
		l.byPeer[peer] = all
	}
}

// keep is add, within a bound on memory.
func (l *ledger) keep(peer string, more ...*Tally) {
	l.mu.Lock()
	if l.byPeer[peer] == nil && len(l.byPeer) >= xfer.MaxPeers {
		peer = ""
	}
	l.mu.Unlock()
	l.add(peer, more...)
}

// Stats returns the agent's tallies, ordered by peer.
func (a *Agent) Stats() (all []Tally) {
	var sum ledger
	d := &a.peers
	d.mu.RLock() // so that no peer moves to the ledger meanwhile
	defer d.mu.RUnlock()
	for _, p := range d.byID {
		p.mu.Lock()
		sum.add(p.card.Name, p.tallies...)
		p.mu.Unlock()
	}
	d.ledger.mu.Lock()
	defer d.ledger.mu.Unlock()
	for peer, kept := range d.ledger.byPeer {
		sum.add(peer, kept...)
	}
	for _, peer := range slices.Sorted(maps.Keys(sum.byPeer)) {
		for _, t := range sum.byPeer[peer] {
			t.Peer = peer
			all = append(all, *t)
		}
	}
	return all
}
