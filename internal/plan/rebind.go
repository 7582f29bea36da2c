package plan

import (
	"cmp"
	"slices"

	"github.com/ferryxfer/ferry/internal/region"
)

// Live reports whether all of the plan's regions are still registered.
func (p *Plan) Live() bool {
	dropped := func(r *region.Region) bool { return r.Gate.Closed() }
	return !slices.ContainsFunc(p.local.regions, dropped) && !slices.ContainsFunc(p.remote.regions, dropped)
}

// Rebind returns the same copies as a plan over live regions. Where one of p's
// regions has been dropped, others stand in for it if they were registered at
// the same time as it was. One that came later may be other memory at a reused
// address, so then the plan is stale.
func (p *Plan) Rebind(localTable, remoteTable *region.Table) (*Plan, error) {
	next, err := newPlan(p.Op, p.LocalKind, p.RemoteKind, len(p.Segments), len(p.Segments))
	if err != nil {
		return nil, err
	}
	next.Descs = p.Descs
	local, remote := standIns{table: localTable}, standIns{table: remoteTable}
	for _, s := range p.Segments {
		if err := cmp.Or(local.find(p.local.regions[s.L], s.Local, s.Len), remote.find(p.remote.regions[s.R], s.Remote, s.Len)); err != nil {
			next.Recycle()
			return nil, err
		}
		next.addAcross(s.Local, s.Remote, s.Len, local.found, remote.found)
	}
	return next, nil
}

// standIns finds the live regions for one side of a plan.
type standIns struct {
	table *region.Table
	// found covers the latest range of old, in address order.
	old   *region.Region
	found []*region.Region
}

func (f *standIns) find(old *region.Region, addr, n uint64) error {
	if old == f.old && len(f.found) == 1 && f.found[0].Contains(addr, n) {
		return nil
	}
	if f.old, f.found = old, f.found[:0]; !old.Gate.Closed() {
		f.found = append(f.found, old)
		return nil
	}
	for at := addr; at < addr+n; {
		var best *region.Region
		for r := range f.table.Overlapping(old.Kind, old.Slice(at-old.Addr, 1)) {
			if r.Gen <= old.LiveAt.Load() && !r.Gate.Closed() && (best == nil || r.End() > best.End()) {
				best = r
			}
		}
		if best == nil {
			return region.Stale(&old.Region)
		}
		f.found, at = append(f.found, best), best.End()
	}
	return nil
}
