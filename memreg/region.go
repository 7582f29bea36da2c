package memreg

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/internal/gate"
)

// Region is one registration: an agent's own, or its view of a peer's. The
// exported fields do not change once it is in a Table.
//
// Whatever touches the memory is inside the region's gate while it does, and
// deregistration closes the gate.
type Region struct {
	Desc
	Kind Kind
	// Gen tells the region from every other that its agent ever registers,
	// at this address or any other. Later regions have higher numbers.
	Gen   uint64
	Label string
	// GPU is the UUID of the device that holds VRAM.
	GPU string
	// Shared marks DRAM from Alloc, which peers on the host can map.
	Shared bool

	Gate gate.Gate

	mu   sync.Mutex
	kept atomic.Pointer[[]keepsake]
}

type keepsake struct {
	key, value any
	release    func()
}

func (r *Region) String() string { return fmt.Sprintf("%v %v", r.Kind, r.Desc) }

// Kept returns what Keep stored under key, or nil. It takes no lock.
func (r *Region) Kept(key any) any {
	if kept := r.kept.Load(); kept != nil {
		for i := range *kept {
			if k := &(*kept)[i]; k.key == key {
				return k.value
			}
		}
	}
	return nil
}

// Keep ties a backend's state, such as a mapping or a key, to the region.
// Release, which may be nil, runs in Forget; or at once, if key is taken.
func (r *Region) Keep(key, value any, release func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.Kept(key) != nil {
		if release != nil {
			release()
		}
		return
	}
	var kept []keepsake
	if old := r.kept.Load(); old != nil {
		kept = slices.Clip(*old)
	}
	kept = append(kept, keepsake{key, value, release})
	r.kept.Store(&kept)
}

// InUse reports whether something is inside the gate, or Forget has something to release.
func (r *Region) InUse() bool {
	if r.Gate.Occupied() {
		return true
	}
	kept := r.kept.Load() // second, since only those inside add to it
	return kept != nil && slices.ContainsFunc(*kept, func(k keepsake) bool { return k.release != nil })
}

// Forget releases all that is kept, newest first. No transfer may be using the region.
func (r *Region) Forget() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if kept := r.kept.Swap(nil); kept != nil {
		for _, k := range slices.Backward(*kept) {
			if k.release != nil {
				k.release()
			}
		}
	}
}

// EnterAll enters every region's gate. If one is closed it enters none, and returns that region.
func EnterAll(regions []*Region) (closed *Region) {
	for i, r := range regions {
		if !r.Gate.Enter() {
			LeaveAll(regions[:i])
			return r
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
