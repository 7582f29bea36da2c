package plan

import (
	"fmt"
	"slices"

	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// resolver finds the regions behind the descriptors of one list.
type resolver struct {
	table *region.Table
	kind  memreg.Kind
	// found covers the latest descriptor, in address order. Successive
	// descriptors mostly share a region, so it doubles as a cache.
	found []*region.Region
}

func newResolver(table *region.Table, kind memreg.Kind, scratch []*region.Region) (resolver, error) {
	if !kind.Valid() && kind < memreg.FirstCustomKind {
		return resolver{}, xfer.Errorf(xfer.ErrInvalid, "unknown memory kind %v", kind)
	}
	return resolver{table: table, kind: kind, found: scratch[:0]}, nil
}

// resolve sets found for d, unless d is empty.
func (v *resolver) resolve(d memreg.Desc) error {
	if d.Len == 0 || len(v.found) == 1 && holds(&v.found[0].Desc, &d) {
		return nil
	}
	if d.Wraps() {
		return xfer.Errorf(xfer.ErrInvalid, "it wraps around the address space")
	}
	v.found = v.found[:0]
	for at := d.Addr; at < d.End(); {
		r := v.table.Find(v.kind, d.Device, at)
		if r == nil {
			return v.missing(d, at)
		}
		v.found, at = append(v.found, r), r.End()
	}
	return nil
}

func (v *resolver) missing(d memreg.Desc, at uint64) error {
	if r := v.table.FindRetired(v.kind, d.Device, at); r != nil {
		return region.Stale(&r.Region)
	}
	if at > d.Addr {
		return xfer.Errorf(xfer.ErrNotRegistered, "it runs %d bytes past the end of region %v", d.End()-at, v.found[len(v.found)-1])
	}
	if r := v.table.FindAnywhere(at); r != nil {
		return xfer.Errorf(xfer.ErrNotRegistered, "wrong kind or device: that address belongs to %v", r)
	}
	return xfer.ErrNotRegistered
}

func (v *resolver) blame(what string, i int, d memreg.Desc, err error) error {
	return fmt.Errorf("%s %d (%v %v): %w", what, i, v.kind, d, err)
}

// CheckList fails unless live regions of table cover every descriptor of list.
func CheckList(list memreg.List, table *region.Table) error {
	v, err := newResolver(table, list.Kind, nil)
	if err != nil {
		return err
	}
	for i, d := range list.Descs {
		if err := v.resolve(d); err != nil {
			return v.blame("descriptor", i, d, err)
		}
	}
	return nil
}

// New pairs the descriptors of two lists and checks each against its side's table.
func New(op xfer.Op, local, remote memreg.List, localTable, remoteTable *region.Table) (*Plan, error) {
	p, err := newPlan(op, local.Kind, remote.Kind, len(local.Descs), len(remote.Descs))
	if err != nil {
		return nil, err
	}
	if err := p.addLists(local, remote, localTable, remoteTable); err != nil {
		p.Recycle()
		return nil, err
	}
	return p, nil
}

func (p *Plan) addLists(local, remote memreg.List, localTable, remoteTable *region.Table) error {
	lv, err := newResolver(localTable, local.Kind, p.scratch[0][:])
	if err != nil {
		return err
	}
	rv, err := newResolver(remoteTable, remote.Kind, p.scratch[1][:])
	if err != nil {
		return err
	}
	for i := 0; i < len(local.Descs); i++ {
		l, r := &local.Descs[i], &remote.Descs[i]
		if l.Len != r.Len {
			return xfer.Errorf(xfer.ErrMismatch, "descriptor %d has %d bytes locally and %d remotely", i, l.Len, r.Len)
		} else if l.Len == 0 {
			continue
		}
		if err := lv.resolve(*l); err != nil {
			return lv.blame("local descriptor", i, *l, err)
		}
		if err := rv.resolve(*r); err != nil {
			return rv.blame("remote descriptor", i, *r, err)
		}
		p.addAcross(l.Addr, r.Addr, l.Len, lv.found, rv.found)
		i += p.addSameRegions(local.Descs[i+1:], remote.Descs[i+1:])
	}
	return nil
}

// addSameRegions adds descriptors for as long as they are valid and lie in
// the regions of the last segment, and returns how many that was.
func (p *Plan) addSameRegions(local, remote []memreg.Desc) (n int) {
	p.Segments = slices.Grow(p.Segments, len(local))
	last := len(p.Segments) - 1
	segs, remote := p.Segments[last:last+1+len(local)], remote[:len(local)]
	s, added := &segs[0], 0
	bounds := [2]memreg.Desc{p.Local[s.L].Desc, p.Remote[s.R].Desc}
	for ; n < len(local); n++ {
		l, r := &local[n], &remote[n]
		if l.Len != r.Len || !holds(&bounds[0], l) || !holds(&bounds[1], r) {
			break
		}
		if p.Bytes += l.Len; s.Local+s.Len == l.Addr && s.Remote+s.Len == r.Addr {
			s.Len += l.Len
			continue
		}
		added++
		next := &segs[added]
		next.Local, next.Remote, next.Len, next.L, next.R = l.Addr, r.Addr, l.Len, s.L, s.R
		s = next
	}
	p.Segments = p.Segments[:last+1+added]
	return n
}

// holds reports whether d is not empty and lies in bounds.
func holds(bounds, d *memreg.Desc) bool {
	offset := d.Addr - bounds.Addr
	return offset < bounds.Len && d.Len-1 < bounds.Len-offset && d.Device == bounds.Device
}
