package agent

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
)

// view is what an agent knows of a peer's regions. What backends keep with
// them, such as mappings, lasts only as long as the control link.
type view struct {
	mu    sync.RWMutex
	table memreg.Table
	// byGen also has retired regions until they are released, so that a
	// revocation waits for the transfers that are still inside them.
	byGen map[uint64]*memreg.Region
	seq   uint64 // of the newest full metadata
}

func (v *view) insert(r *memreg.Region) {
	if v.byGen == nil {
		v.byGen = map[uint64]*memreg.Region{}
	}
	v.byGen[r.Gen] = r
	v.table.Insert(r)
}

// mirror adds a copy of one of the agent's own regions.
func (v *view) mirror(r *memreg.Region) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.table.ClearRetired()
	v.insert(&memreg.Region{Desc: r.Desc, Kind: r.Kind, Gen: r.Gen, Label: r.Label, GPU: r.GPU, Shared: r.Shared})
}

// load merges md, leaving the regions that it already has undisturbed. It
// returns those that md shows to be gone, for release.
func (v *view) load(md *metadata.Metadata) (retired []*memreg.Region) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if md.Seq < v.seq {
		return nil
	}
	for r := range md.Covered(&v.table) {
		if r.Gen <= md.Seq && !md.Lists(r.Gen) {
			retired = append(retired, r)
		}
	}
	v.table.ClearRetired()
	for _, r := range retired {
		v.retireLocked(r)
	}
	for _, r := range md.Regions {
		if v.byGen[r.Gen] == nil {
			v.insert(md.NewRegion(r))
		}
	}
	if !md.Partial {
		v.seq = md.Seq
	}
	return retired
}

// retireLocked closes r, unless it is closed already.
func (v *view) retireLocked(r *memreg.Region) {
	if !r.Gate.Closed() {
		r.Gate.Close()
		v.table.Retire(r)
	}
}

// retire makes later requests for those generations fail as stale, and returns the regions, for release.
func (v *view) retire(gens []uint64) (retired []*memreg.Region) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, gen := range gens {
		if r := v.byGen[gen]; r != nil {
			v.retireLocked(r)
			retired = append(retired, r)
		}
	}
	return retired
}

// retireAll is retire for every region.
func (v *view) retireAll() []*memreg.Region {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.table, v.seq = memreg.Table{}, 0
	for _, r := range v.byGen {
		r.Gate.Close()
	}
	return slices.Collect(maps.Values(v.byGen))
}

// release waits for the requests inside retired regions, and unmaps them.
func (v *view) release(retired []*memreg.Region) {
	for _, r := range retired {
		r.Gate.Shut()
		r.Forget()
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, r := range retired {
		if v.byGen[r.Gen] == r {
			delete(v.byGen, r.Gen)
		}
	}
}

// unmap drops what backends keep. No request may be using a backend.
func (v *view) unmap() {
	v.mu.RLock()
	regions := slices.Collect(maps.Values(v.byGen))
	v.mu.RUnlock()
	for _, r := range regions {
		r.Forget()
	}
}

// regions returns the live regions in the order of their registration.
func (v *view) regions() []*memreg.Region {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return slices.SortedFunc(v.table.All(), func(a, b *memreg.Region) int { return cmp.Compare(a.Gen, b.Gen) })
}
