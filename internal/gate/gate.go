// Package gate counts the users of a resource, so that its owner can turn new
// ones away and wait for the rest to leave.
package gate

import "sync/atomic"

const closed = 1 << 62

// Gate takes no lock, since every transfer passes several. Its zero value is open.
type Gate struct {
	state atomic.Int64 // the number of users, plus the closed bit
	// empty is made by Shut. Whoever takes it out again closes it.
	empty atomic.Pointer[chan struct{}]
}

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
func (g *Gate) Leave() {
	if g.state.Add(-1) == closed {
		g.wake()
	}
}

func (g *Gate) wake() {
	if empty := g.empty.Swap(nil); empty != nil {
		close(*empty)
	}
}

// Close makes every later Enter fail.
func (g *Gate) Close() { g.state.Or(closed) }

// Closed reports whether Close has been called.
func (g *Gate) Closed() bool { return g.state.Load()&closed != 0 }

// Occupied reports whether somebody is inside.
func (g *Gate) Occupied() bool { return g.state.Load()&^closed != 0 }

// Shut closes the gate and waits until nobody is inside.
func (g *Gate) Shut() {
	for g.Close(); g.Occupied(); {
		empty := g.empty.Load()
		if empty == nil {
			if empty = new(make(chan struct{})); !g.empty.CompareAndSwap(nil, empty) {
				continue
			}
		}
		if !g.Occupied() { // the last user left before the channel was there
			g.wake()
		}
		<-*empty
	}
}

// Go runs f in a goroutine that counts as a user. It reports false, and does not
// run f, once the gate is closed.
func (g *Gate) Go(f func()) bool {
	if !g.Enter() {
		return false
	}
	go func() {
		defer g.Leave()
		f()
	}()
	return true
}
