// Package plan checks requests against the regions on both sides, and merges
// their descriptors into the segments that backends copy.
package plan

import (
	"cmp"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Plan is a checked request. Backends see only the part that it embeds.
type Plan struct {
	backend.Plan
	Descs int // as given

	local, remote side
	scratch       [2][2]*region.Region // saves the resolvers an allocation
}

var plans = sync.Pool{New: func() any { return new(Plan) }}

func newPlan(op xfer.Op, local, remote memreg.Kind, nLocal, nRemote int) (*Plan, error) {
	switch {
	case op > xfer.Write:
		return nil, xfer.Errorf(xfer.ErrInvalid, "unknown operation %v", op)
	case nLocal != nRemote:
		return nil, xfer.Errorf(xfer.ErrMismatch, "%d local descriptors and %d remote", nLocal, nRemote)
	case nLocal > xfer.MaxDescs:
		return nil, xfer.Errorf(xfer.ErrLimit, "%d descriptors in a request; the most is %d", nLocal, xfer.MaxDescs)
	}
	p := plans.Get().(*Plan)
	p.Op, p.LocalKind, p.RemoteKind, p.Bytes, p.Descs = op, local, remote, 0, nLocal
	p.Segments = slices.Grow(p.Segments, nLocal)
	return p, nil
}

// Recycle lets a later request reuse the plan's storage.
func (p *Plan) Recycle() {
	p.local.reset()
	p.remote.reset()
	clear(p.Local)
	clear(p.Remote)
	p.Local, p.Remote, p.Segments = p.Local[:0], p.Remote[:0], p.Segments[:0]
	plans.Put(p)
}

// Enter keeps the plan's regions registered until Leave. It fails as stale if one has been dropped.
func (p *Plan) Enter() error {
	err := region.EnterAll(p.local.regions)
	if err == nil {
		if err = region.EnterAll(p.remote.regions); err != nil {
			region.LeaveAll(p.local.regions)
		}
	}
	return err
}

// Leave undoes Enter.
func (p *Plan) Leave() {
	region.LeaveAll(p.local.regions)
	region.LeaveAll(p.remote.regions)
}

// side is the regions at one end of a plan, in the order of the backend's list.
type side struct {
	regions []*region.Region
	// hints is by generation, and may be wrong, so it is never cleared.
	hints [512]uint32
	// beyond has the regions after the first few, which are found by a scan.
	beyond map[*region.Region]uint32
}

const scanned = 8

func (x *side) reset() {
	if len(x.regions) > scanned {
		clear(x.beyond)
	}
	clear(x.regions)
	x.regions = x.regions[:0]
}

// intern returns r's position, and adds it to the side and to list if it is new.
func (x *side) intern(list *[]*backend.Region, r *region.Region) uint32 {
	n, hint := len(x.regions), &x.hints[r.Gen%uint64(len(x.hints))]
	if int(*hint) < n && x.regions[*hint] == r {
		return *hint
	}
	if i := slices.Index(x.regions[:min(n, scanned)], r); i >= 0 {
		return uint32(i)
	}
	if n >= scanned {
		if i, ok := x.beyond[r]; ok {
			return i
		}
		if x.beyond == nil {
			x.beyond = map[*region.Region]uint32{}
		}
		x.beyond[r] = uint32(n)
	}
	x.regions, *list, *hint = append(x.regions, r), append(*list, &r.Region), uint32(n)
	return *hint
}

func (p *Plan) internLocal(r *region.Region) uint32  { return p.local.intern(&p.Local, r) }
func (p *Plan) internRemote(r *region.Region) uint32 { return p.remote.intern(&p.Remote, r) }

// extend grows the last segment by n bytes if the given addresses continue it on both sides.
func extend(segs []backend.Segment, local, remote, n uint64, l, r uint32) bool {
	if len(segs) == 0 {
		return false
	}
	t := &segs[len(segs)-1]
	if t.Local+t.Len != local || t.Remote+t.Len != remote || t.L != l || t.R != r {
		return false
	}
	t.Len += n
	return true
}

// push appends a segment field by field: a Segment value would be built on the
// stack and copied, which stalls the store buffer.
func push(segs []backend.Segment, local, remote, n uint64, l, r uint32) []backend.Segment {
	segs = append(segs, backend.Segment{})
	t := &segs[len(segs)-1]
	t.Local, t.Remote, t.Len, t.L, t.R = local, remote, n, l, r
	return segs
}

func (p *Plan) add(local, remote, n uint64, l, r uint32) {
	if !extend(p.Segments, local, remote, n, l, r) {
		p.Segments = push(p.Segments, local, remote, n, l, r)
	}
	p.Bytes += n
}

// addAcross adds a copy that may run through several regions on either side.
// Both slices are in address order and cover their side.
func (p *Plan) addAcross(local, remote, n uint64, ls, rs []*region.Region) {
	for n > 0 {
		step := min(n, ls[0].End()-local, rs[0].End()-remote)
		p.add(local, remote, step, p.internLocal(ls[0]), p.internRemote(rs[0]))
		local, remote, n = local+step, remote+step, n-step
		if local == ls[0].End() {
			ls = ls[1:]
		}
		if remote == rs[0].End() {
			rs = rs[1:]
		}
	}
}

// CheckDisjoint fails if the plan writes an address that it also reads, since
// segments move in no fixed order. It is for plans within one process.
func (p *Plan) CheckDisjoint() error {
	if p.LocalKind != p.RemoteKind || !hull(p.Local).Overlaps(hull(p.Remote)) {
		return nil
	}
	type edge struct {
		addr, end uint64
		side      int
	}
	edges := make([]edge, 0, 2*len(p.Segments))
	for _, s := range p.Segments {
		edges = append(edges, edge{s.Local, s.Local + s.Len, 0}, edge{s.Remote, s.Remote + s.Len, 1})
	}
	slices.SortFunc(edges, func(a, b edge) int { return cmp.Compare(a.addr, b.addr) })
	var reach [2]uint64
	for _, e := range edges {
		if e.addr < reach[1-e.side] {
			return xfer.Errorf(xfer.ErrInvalid, "source and destination overlap at %#x", e.addr)
		}
		reach[e.side] = max(reach[e.side], e.end)
	}
	return nil
}

func hull(regions []*backend.Region) memreg.Desc {
	if len(regions) == 0 {
		return memreg.Desc{}
	}
	low, high := regions[0].Addr, regions[0].End()
	for _, r := range regions[1:] {
		low, high = min(low, r.Addr), max(high, r.End())
	}
	return memreg.Desc{Addr: low, Len: high - low}
}
