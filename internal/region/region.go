// Package region holds registrations as the agent sees them, and finds them by address.
package region

import (
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/xfer"
)

// Region is one registration: an agent's own, or its view of a peer's.
type Region struct {
	backend.Region
	// Gate is entered by whatever touches the memory, and closed when the registration is dropped.
	Gate gate.Gate
	// LiveAt is the owner's latest sequence number at which the region is known
	// to have been registered. A live region whose Gen is no higher was registered
	// at that same moment, so where the two overlap they are the same memory.
	LiveAt atomic.Uint64
	// Pinned marks Go memory of our own that is being kept in place. The registry's lock guards it.
	Pinned bool
}

// Clone returns the same registration, with an open gate and nothing attached.
func (r *Region) Clone() *Region {
	c := new(Region)
	c.Desc, c.Kind, c.Gen, c.Label, c.GPU, c.Shared = r.Desc, r.Kind, r.Gen, r.Label, r.GPU, r.Shared
	c.LiveAt.Store(max(r.LiveAt.Load(), r.Gen))
	return c
}

// Set is a table and its lock.
type Set struct {
	sync.RWMutex
	Table
}

// Stale is the error for using r after its registration has ended.
func Stale(r *backend.Region) error {
	return xfer.Errorf(xfer.ErrStale, "region %v was deregistered, or its metadata was replaced or invalidated", r)
}

// EnterAll enters every region's gate. If one is closed it enters none, and fails as stale.
func EnterAll(regions []*Region) error {
	for i, r := range regions {
		if !r.Gate.Enter() {
			LeaveAll(regions[:i])
			return Stale(&r.Region)
		}
	}
	return nil
}

// LeaveAll undoes EnterAll.
func LeaveAll(regions []*Region) {
	for _, r := range regions {
		r.Gate.Leave()
	}
}
