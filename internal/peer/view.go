package peer

import (
	"cmp"
	"maps"
	"slices"

	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
)

// View is what an agent knows of a peer's regions. What backends attach to them,
// such as mappings, lasts only as long as the control link.
type View struct {
	// Live is for reading, under its lock, which guards the rest too.
	Live region.Set
	// byGen also has retired regions until they are released, so that a
	// revocation waits for the transfers that are still inside them.
	byGen map[uint64]*region.Region
	seq   uint64 // of the newest full metadata
}

func (v *View) insert(r *region.Region) {
	if v.byGen == nil {
		v.byGen = map[uint64]*region.Region{}
	}
	v.byGen[r.Gen] = r
	v.Live.Insert(r)
}

// load merges md, leaving the regions that it already has undisturbed. It
// returns those that md shows to be gone, for release.
func (v *View) load(md *metadata.Metadata) (retired []*region.Region) {
	v.Live.Lock()
	defer v.Live.Unlock()
	if md.Seq < v.seq {
		return nil
	}
	for _, listed := range md.Regions {
		r := v.byGen[listed.Gen]
		if r == nil {
			r = new(region.Region)
			r.Desc, r.Kind, r.Gen, r.Label, r.Shared = listed.Range.Desc(), listed.Range.Kind, listed.Gen, listed.Label, listed.Shared
			if r.Kind == memreg.VRAM {
				r.GPU = md.GPUs[listed.GPU]
			}
			v.insert(r)
		}
		r.LiveAt.Store(max(r.LiveAt.Load(), md.Seq))
	}
	// Those that md lists, and those that are newer than it, are now live at its Seq or later.
	for r := range v.Live.CoveredBy(md) {
		if r.LiveAt.Load() < md.Seq {
			retired = append(retired, r)
		}
	}
	v.Live.ClearRetired()
	for _, r := range retired {
		v.close(r)
	}
	if !md.Partial {
		v.seq = md.Seq
	}
	return retired
}

func (v *View) close(r *region.Region) {
	if !r.Gate.Closed() {
		r.Gate.Close()
		v.Live.Retire(r)
	}
}

// retire makes later requests for the revoked generations fail as stale, or move to
// their renewals. It returns the regions, for release. A LiveAt of 0 is unknown.
func (v *View) retire(revoked proto.Revocation) (retired []*region.Region) {
	v.Live.Lock()
	defer v.Live.Unlock()
	for _, gen := range revoked.Gens {
		r := v.byGen[gen]
		if r == nil {
			continue
		}
		if was := r.LiveAt.Load(); was != 0 {
			r.LiveAt.Store(max(was, revoked.LiveAt))
		}
		if retired = append(retired, r); revoked.Renewed && !r.Gate.Closed() {
			r.Gate.Close()
			v.Live.Remove(r)
			v.insert(r.Clone())
		} else {
			v.close(r)
		}
	}
	return retired
}

// retireAll is retire for every region, with none to stand in for them later.
func (v *View) retireAll() []*region.Region {
	v.Live.Lock()
	defer v.Live.Unlock()
	v.Live.Table, v.seq = region.Table{}, 0
	for _, r := range v.byGen {
		r.LiveAt.Store(0)
		r.Gate.Close()
	}
	return slices.Collect(maps.Values(v.byGen))
}

// release waits for the requests inside retired regions, and unmaps them.
func (v *View) release(retired []*region.Region) {
	for _, r := range retired {
		r.Gate.Shut()
		r.Release()
	}
	v.Live.Lock()
	defer v.Live.Unlock()
	for _, r := range retired {
		if v.byGen[r.Gen] == r {
			delete(v.byGen, r.Gen)
		}
	}
	if len(v.byGen) == 0 {
		v.byGen = nil // a map does not shrink
	}
}

// unmap frees what backends have attached. No request may be using a backend.
func (v *View) unmap() {
	v.Live.RLock()
	regions := slices.Collect(maps.Values(v.byGen))
	v.Live.RUnlock()
	for _, r := range regions {
		r.Release()
	}
}

// Regions returns the live regions in the order of their registration.
func (v *View) Regions() []*region.Region {
	v.Live.RLock()
	defer v.Live.RUnlock()
	return slices.SortedFunc(v.Live.All(), func(a, b *region.Region) int { return cmp.Compare(a.Gen, b.Gen) })
}

// mirror implements registry.Mirror. It fills the view of an agent that is its own peer.
type mirror struct{ *Peer }

func (m mirror) Added(own *region.Region) {
	m.View.Live.Lock()
	defer m.View.Live.Unlock()
	m.View.Live.ClearRetired()
	m.View.insert(own.Clone())
}

func (m mirror) Dropped(gens []uint64, liveAt uint64) {
	retired := m.View.retire(proto.Revocation{Gens: gens, LiveAt: liveAt})
	m.table.background.Go(func() { m.View.release(retired) })
}
