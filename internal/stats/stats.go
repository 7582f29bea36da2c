// Package stats counts an agent's requests, by peer and backend.
package stats

import (
	"maps"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/xfer"
)

// Tally has the fields of agent.Tally, which explains them.
type Tally struct {
	Peer, Backend              string
	Requests, Bytes, Fallbacks uint64
	Time                       time.Duration
	Latency                    [26]uint64
	Errors                     map[string]uint64
}

// Ledger has an account for each peer's name. Its lock is taken before an account's. Its zero value is ready.
type Ledger struct {
	mu       sync.Mutex
	accounts map[string]*Account
}

// Account is the tallies of one name, which are few enough to scan.
type Account struct {
	name  string
	users int // guarded by the ledger

	mu      sync.Mutex
	tallies []*Tally
}

// Open returns a name's account, for use until Release.
func (l *Ledger) Open(name string) *Account {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.account(name)
	a.users++
	return a
}

func (l *Ledger) account(name string) *Account {
	if l.accounts == nil {
		l.accounts = map[string]*Account{}
	}
	if l.accounts[name] == nil {
		l.accounts[name] = &Account{name: name}
	}
	return l.accounts[name]
}

// Release undoes Open. Past xfer.MaxPeers accounts, one that is no longer in use joins that of the empty name.
func (l *Ledger) Release(a *Account) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if a.users--; a.users > 0 {
		return
	}
	tallies := a.appendTo(nil)
	if len(tallies) > 0 && len(l.accounts) <= xfer.MaxPeers {
		return
	}
	delete(l.accounts, a.name)
	for _, t := range tallies {
		l.account("").add(&t)
	}
}

// All returns every tally, ordered by peer.
func (l *Ledger) All() (all []Tally) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(l.accounts)) {
		all = l.accounts[name].appendTo(all)
	}
	return all
}

func (a *Account) appendTo(all []Tally) []Tally {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, t := range a.tallies {
		all = append(all, *t)
		all[len(all)-1].Errors = maps.Clone(t.Errors)
	}
	return all
}

func (a *Account) of(backend string) *Tally {
	for _, t := range a.tallies {
		if t.Backend == backend {
			return t
		}
	}
	a.tallies = append(a.tallies, &Tally{Peer: a.name, Backend: backend, Errors: map[string]uint64{}})
	return a.tallies[len(a.tallies)-1]
}

func (a *Account) add(more *Tally) {
	a.mu.Lock()
	defer a.mu.Unlock()
	t := a.of(more.Backend)
	t.Requests, t.Bytes, t.Fallbacks, t.Time = t.Requests+more.Requests, t.Bytes+more.Bytes, t.Fallbacks+more.Fallbacks, t.Time+more.Time
	for i, n := range more.Latency {
		t.Latency[i] += n
	}
	for kind, n := range more.Errors {
		t.Errors[kind] += n
	}
}

// Succeeded counts a request.
func (a *Account) Succeeded(backend string, bytes uint64, d time.Duration, fallback bool) {
	a.mu.Lock()
	t := a.of(backend)
	t.Requests, t.Bytes, t.Time = t.Requests+1, t.Bytes+bytes, t.Time+d
	t.Latency[min(bits.Len64(uint64(d>>10)), len(t.Latency)-1)]++
	if fallback {
		t.Fallbacks++
	}
	a.mu.Unlock()
}

// Failed counts a request by the kind of its error.
func (a *Account) Failed(backend string, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.of(backend).Errors[xfer.KindOf(err)]++
}
