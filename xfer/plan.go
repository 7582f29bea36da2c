package xfer

import (
	"cmp"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/memreg"
)

// Segment is one contiguous copy that lies within one region on each side.
// Each address is in its owner's process.
type Segment struct {
	Local, Remote, Len uint64
	L, R               uint32 // indices into Plan.Local and Plan.Remote
}

// Plan is a checked request: its segments are registered, not empty, and merged
// with their neighbours. Backends only read it.
type Plan struct {
	Op                    Op
	LocalKind, RemoteKind memreg.Kind
	Local, Remote         []*memreg.Region // each region once
	Segments              []Segment
	Bytes                 uint64
	Descs                 int

	localIndex, remoteIndex regionIndex
	scratch                 [2][2]*memreg.Region // saves the resolvers an allocation
}

var plans = sync.Pool{New: func() any { return new(Plan) }}

func newPlan(op Op, local, remote memreg.Kind, nLocal, nRemote int) (*Plan, error) {
	switch {
	case op > Write:
		return nil, Errorf(ErrInvalid, "unknown operation %v", op)
	case nLocal != nRemote:
		return nil, Errorf(ErrMismatch, "%d local descriptors and %d remote", nLocal, nRemote)
	case nLocal > MaxDescs:
		return nil, Errorf(ErrLimit, "%d descriptors in a request; the most is %d", nLocal, MaxDescs)
	}
	p := plans.Get().(*Plan)
	p.Op, p.LocalKind, p.RemoteKind, p.Bytes, p.Descs = op, local, remote, 0, nLocal
	p.Segments = slices.Grow(p.Segments, nLocal)
	return p, nil
}

// HasVRAM reports whether either side is GPU memory.
func (p *Plan) HasVRAM() bool { return p.LocalKind == memreg.VRAM || p.RemoteKind == memreg.VRAM }

// Recycle lets a later request reuse the plan's storage.
func (p *Plan) Recycle() {
	if len(p.Local) > scanned {
		clear(p.localIndex.beyond)
	}
	if len(p.Remote) > scanned {
		clear(p.remoteIndex.beyond)
	}
	clear(p.Local)
	clear(p.Remote)
	p.Local, p.Remote, p.Segments = p.Local[:0], p.Remote[:0], p.Segments[:0]
	plans.Put(p)
}

// regionIndex finds a region's position in a plan's list.
type regionIndex struct {
	// hints is by generation, and may be wrong, so it is never cleared.
	hints [512]uint32
	// beyond has the regions after the first few, which are found by a scan.
	beyond map[*memreg.Region]uint32
}

const scanned = 8

// intern returns r's position in regions, adding it if it is new.
func (x *regionIndex) intern(regions *[]*memreg.Region, r *memreg.Region) uint32 {
	n, hint := len(*regions), &x.hints[r.Gen%uint64(len(x.hints))]
	if int(*hint) < n && (*regions)[*hint] == r {
		return *hint
	}
	if i := slices.Index((*regions)[:min(n, scanned)], r); i >= 0 {
		return uint32(i)
	}
	if n >= scanned {
		if i, ok := x.beyond[r]; ok {
			return i
		}
		if x.beyond == nil {
			x.beyond = map[*memreg.Region]uint32{}
		}
		x.beyond[r] = uint32(n)
	}
	*regions, *hint = append(*regions, r), uint32(n)
	return *hint
}

func (p *Plan) internLocal(r *memreg.Region) uint32  { return p.localIndex.intern(&p.Local, r) }
func (p *Plan) internRemote(r *memreg.Region) uint32 { return p.remoteIndex.intern(&p.Remote, r) }

// extend grows the last segment by n bytes if the given addresses continue it on both sides.
func extend(segs []Segment, local, remote, n uint64, l, r uint32) bool {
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
func push(segs []Segment, local, remote, n uint64, l, r uint32) []Segment {
	segs = append(segs, Segment{})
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
func (p *Plan) addAcross(local, remote, n uint64, ls, rs []*memreg.Region) {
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

// checkLive fails if one of the plan's regions has been deregistered.
func (p *Plan) checkLive() error {
	for _, regions := range [2][]*memreg.Region{p.Local, p.Remote} {
		for _, r := range regions {
			if r.Gate.Closed() {
				return StaleRegion(r)
			}
		}
	}
	return nil
}

// StaleRegion is the error for using r after its registration has ended.
func StaleRegion(r *memreg.Region) error {
	return Errorf(ErrStale, "region %v was deregistered, or its metadata was replaced or invalidated", r)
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
			return Errorf(ErrInvalid, "source and destination overlap at %#x", e.addr)
		}
		reach[e.side] = max(reach[e.side], e.end)
	}
	return nil
}

func hull(regions []*memreg.Region) memreg.Desc {
	if len(regions) == 0 {
		return memreg.Desc{}
	}
	low, high := regions[0].Addr, regions[0].End()
	for _, r := range regions[1:] {
		low, high = min(low, r.Addr), max(high, r.End())
	}
	return memreg.Desc{Addr: low, Len: high - low}
}

// Cursor hands out a plan's segments in chunks.
type Cursor struct {
	rest []Segment
	skip uint64 // bytes of rest[0] already handed out
}

// NewCursor starts at the first of segs.
func NewCursor(segs []Segment) Cursor { return Cursor{rest: segs} }

// Left is the number of segments not yet wholly handed out.
func (c *Cursor) Left() int { return len(c.rest) }

// Next fills dst, up to its capacity, with at most limit bytes of segments,
// cutting the last one if it must. It returns them and their size.
func (c *Cursor) Next(dst []Segment, limit uint64) (chunk []Segment, size uint64) {
	dst = dst[:0]
	rest, skip := c.rest, c.skip
	for len(rest) > 0 && len(dst) < cap(dst) && size < limit {
		s := &rest[0]
		n := min(s.Len-skip, limit-size)
		dst = push(dst, s.Local+skip, s.Remote+skip, n, s.L, s.R)
		size += n
		if skip += n; skip == s.Len {
			rest, skip = rest[1:], 0
		}
	}
	c.rest, c.skip = rest, skip
	return dst, size
}
