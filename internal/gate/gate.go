// Package gate counts the users of a resource, so that its owner can turn new
// ones away and wait for the rest to leave.
package gate

import (
	"sync/atomic"
	"time"
)

const closed = 1 << 62

// Gate is one word, since every region has one. Its zero value is open.
type Gate struct{ state atomic.Int64 }

// Enter admits a user, who must call Leave. It reports false once the gate is closed.
func (g *Gate) Enter() bool {
	for {
		s := g.state.Load()
		if s&closed != 0 {
			return false
		}
		if g.state.CompareAndSwap(s, s+1) {
			return true
		}
	}
}

// Leave ends one successful Enter.
func (g *Gate) Leave() { g.state.Add(-1) }

// Close makes every later Enter fail.
func (g *Gate) Close() { g.state.Or(closed) }

// Closed reports whether Close has been called.
func (g *Gate) Closed() bool { return g.state.Load()&closed != 0 }

// Occupied reports whether somebody is inside.
func (g *Gate) Occupied() bool { return g.state.Load()&^closed != 0 }

// Shut closes the gate and waits until nobody is inside. It polls, which keeps
// Leave to one instruction on the transfer path.
func (g *Gate) Shut() {
	g.Close()
	for nap := 20 * time.Microsecond; g.Occupied(); nap = min(2*nap, 20*time.Millisecond) {
		time.Sleep(nap)
	}
}
