package plan

import (
	"math/bits"
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Blocks is a checked list from which requests pick blocks by index. It is
// stored as strided runs, so its cost does not depend on the number of blocks.
// It does not change once made.
type Blocks struct {
	kind memreg.Kind
	runs []run
	n    uint64
	// Block i is in one of runs[index[i>>shift] : index[i>>shift+1]+1].
	index []uint32
	shift int
}

// run is a stretch of blocks that share a region.
type run struct {
	first, count      uint64 // block numbers
	addr, len, stride uint64
	// regions is empty for empty blocks. It has several entries for a single
	// block that crosses from one region into the next.
	regions []*region.Region
}

// Kind is that of the blocks' memory.
func (b *Blocks) Kind() memreg.Kind { return b.kind }

// Len is the number of blocks.
func (b *Blocks) Len() int { return int(b.n) }

const manyRuns = 1 << 14

// NewBlocks checks a list against a table. Evenly spaced descriptors become one run.
func NewBlocks(list memreg.List, table *region.Table) (*Blocks, error) {
	v, err := newResolver(table, list.Kind, nil)
	if err != nil {
		return nil, err
	}
	b := &Blocks{kind: list.Kind}
	for descs := list.Descs; len(descs) > 0; {
		if len(b.runs) == manyRuns { // growing by steps would copy them again and again
			b.runs = slices.Grow(b.runs, len(descs))
		}
		r := memreg.LeadingRun(descs)
		if err := b.add(&v, r); err != nil {
			return nil, err
		}
		descs = descs[r.Count:]
	}
	return b.indexed(), nil
}

// NewStridedBlocks checks runs against a table.
func NewStridedBlocks(runs memreg.Runs, table *region.Table) (*Blocks, error) {
	v, err := newResolver(table, runs.Kind, nil)
	if err != nil {
		return nil, err
	}
	b := &Blocks{kind: runs.Kind, runs: make([]run, 0, len(runs.Runs))}
	for i, r := range runs.Runs {
		high, span := bits.Mul64(r.Stride, r.Count-1)
		switch {
		case r.Count == 0:
			continue
		case r.Count > xfer.MaxBlocks-b.n:
			return nil, xfer.Errorf(xfer.ErrLimit, "run %d takes the list past %d blocks", i, uint64(xfer.MaxBlocks))
		case r.Count > 1 && r.Stride < r.Len:
			return nil, xfer.Errorf(xfer.ErrInvalid, "run %d has a stride of %d, less than its length of %d", i, r.Stride, r.Len)
		case high != 0 || r.Addr+span < r.Addr:
			return nil, xfer.Errorf(xfer.ErrInvalid, "run %d wraps around the address space", i)
		}
		if err := b.add(&v, r); err != nil {
			return nil, err
		}
	}
	return b.indexed(), nil
}

// add appends r, cut wherever it passes into another region.
func (b *Blocks) add(v *resolver, r memreg.Run) error {
	for done := uint64(0); done < r.Count; {
		d := r.Block(done)
		next := run{first: b.n, count: r.Count - done, addr: d.Addr, len: d.Len, stride: r.Stride}
		if d.Len > 0 {
			if err := v.resolve(d); err != nil {
				return v.blame("descriptor", int(b.n), d, err)
			}
			if len(v.found) == 1 && next.count > 1 {
				next.count = min(next.count, 1+(v.found[0].End()-d.End())/r.Stride)
			} else {
				next.count = 1
			}
			if n := len(b.runs); n > 0 && slices.Equal(b.runs[n-1].regions, v.found) {
				next.regions = b.runs[n-1].regions
			} else {
				next.regions = slices.Clone(v.found)
			}
		}
		b.runs = append(b.runs, next)
		b.n += next.count
		done += next.count
	}
	return nil
}

func (b *Blocks) indexed() *Blocks {
	if b.n == 0 {
		return b
	}
	b.shift = bits.Len64(b.n/uint64(len(b.runs))) - 1
	b.index = make([]uint32, (b.n-1)>>b.shift+2)
	at := 0
	for i := range b.index {
		for at+1 < len(b.runs) && b.runs[at+1].first <= uint64(i)<<b.shift {
			at++
		}
		b.index[i] = uint32(at)
	}
	return b
}

// find returns the run that holds block i, or nil.
func (b *Blocks) find(i uint64) *run {
	if i >= b.n {
		return nil
	}
	low, high := b.index[i>>b.shift], b.index[i>>b.shift+1]
	for low < high {
		if mid := (low + high + 1) / 2; b.runs[mid].first <= i {
			low = mid
		} else {
			high = mid - 1
		}
	}
	return &b.runs[low]
}

// NewIndexed pairs the chosen blocks of two lists. The plan may not be Live.
func NewIndexed(op xfer.Op, local *Blocks, localIndices []int, remote *Blocks, remoteIndices []int) (*Plan, error) {
	p, err := newPlan(op, local.kind, remote.kind, len(localIndices), len(remoteIndices))
	if err != nil {
		return nil, err
	}
	if err := p.addBlocks(local, localIndices, remote, remoteIndices); err != nil {
		p.Recycle()
		return nil, err
	}
	return p, nil
}

func (p *Plan) addBlocks(local *Blocks, li []int, remote *Blocks, ri []int) error {
	for i := 0; i < len(li); {
		l, r := local.find(uint64(li[i])), remote.find(uint64(ri[i]))
		switch {
		case l == nil:
			return xfer.Errorf(xfer.ErrInvalid, "local index %d, at position %d, is outside a list of %d blocks", li[i], i, local.n)
		case r == nil:
			return xfer.Errorf(xfer.ErrInvalid, "remote index %d, at position %d, is outside a list of %d blocks", ri[i], i, remote.n)
		case l.len != r.len:
			return xfer.Errorf(xfer.ErrMismatch, "at position %d, local block %d has %d bytes and remote block %d has %d",
				i, li[i], l.len, ri[i], r.len)
		case len(l.regions) != 1 || len(r.regions) != 1:
			p.addAcross(l.address(li[i]), r.address(ri[i]), l.len, l.regions, r.regions)
			i++
			continue
		}
		lRegion, rRegion := p.internLocal(l.regions[0]), p.internRemote(r.regions[0])
		p.add(l.address(li[i]), r.address(ri[i]), l.len, lRegion, rRegion)
		if i+1 < len(li) && uint64(li[i+1])-l.first < l.count {
			i += p.addWithin(l, li[i:], r, ri[i:], lRegion, rRegion)
		} else {
			i++
		}
	}
	return nil
}

func (r *run) address(block int) uint64 { return r.addr + (uint64(block)-r.first)*r.stride }

// addWithin adds the blocks after the first for as long as they stay in runs l and r,
// and returns how many it has passed. Nearly every block of a KV transfer goes through here.
func (p *Plan) addWithin(l *run, li []int, r *run, ri []int, lRegion, rRegion uint32) int {
	p.Segments = slices.Grow(p.Segments, len(li))
	last := len(p.Segments) - 1
	w := pairing{
		[2]uint64{l.first, r.first}, [2]uint64{l.count, r.count}, [2]uint64{l.addr, r.addr}, [2]uint64{l.stride, r.stride},
		l.len, lRegion, rRegion,
	}
	n, added := w.fill(p.Segments[last:last+len(li)], li, ri)
	p.Segments = p.Segments[:last+1+added]
	p.Bytes += uint64(n-1) * l.len
	return n
}

// pairing is two runs behind one pointer, which leaves fill enough registers.
type pairing struct {
	first, count, addr, stride [2]uint64
	len                        uint64
	l, r                       uint32
}

// fill goes on from segs[0], which holds the first block. It returns the number
// of blocks that it has passed, that one included, and of segments added.
//
//go:noinline
func (w *pairing) fill(segs []backend.Segment, li, ri []int) (n, added int) {
	li, ri = li[:len(segs)], ri[:len(segs)]
	s := &segs[0]
	for n = 1; n < len(li); n++ {
		a, b := uint64(li[n])-w.first[0], uint64(ri[n])-w.first[1]
		if a >= w.count[0] || b >= w.count[1] {
			break
		}
		a, b = a*w.stride[0]+w.addr[0], b*w.stride[1]+w.addr[1]
		if s.Local+s.Len == a && s.Remote+s.Len == b {
			s.Len += w.len
			continue
		}
		added++
		s = &segs[added]
		s.Local, s.Remote, s.Len, s.L, s.R = a, b, w.len, w.l, w.r
	}
	return n, added
}
