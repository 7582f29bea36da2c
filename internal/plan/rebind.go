package plan

import (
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
	var ls, rs []*region.Region
	for _, s := range p.Segments {
		if ls, err = standIns(ls[:0], localTable, p.local.regions[s.L], s.Local, s.Len); err == nil {
			rs, err = standIns(rs[:0], remoteTable, p.remote.regions[s.R], s.Remote, s.Len)
		}
		if err != nil {
			next.Recycle()
			return nil, err
		}
		next.addAcross(s.Local, s.Remote, s.Len, ls, rs)
	}
	return next, nil
}

// standIns appends live regions that cover n bytes of old at addr, in address order.
func standIns(found []*region.Region, table *region.Table, old *region.Region, addr, n uint64) ([]*region.Region, error) {
	if !old.Gate.Closed() {
		return append(found, old), nil
	}
	for at := addr; at < addr+n; {
		var best *region.Region
		for r := range table.Overlapping(old.Kind, old.Slice(at-old.Addr, 1)) {
			if r.Gen <= old.LiveAt.Load() && (best == nil || r.End() > best.End()) {
				best = r
			}
		}
		if best == nil {
			return nil, region.Stale(&old.Region)
		}
		found, at = append(found, best), best.End()
	}
	return found, nil
}
