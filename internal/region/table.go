package region

import (
	"cmp"
	"iter"
	"math/rand/v2"

	"github.com/ferryxfer/ferry/memreg"
)

// Table finds regions by address. They may overlap and nest in any way, and
// each operation takes logarithmic time. The caller does the locking.
type Table struct {
	roots map[space]*node
	n     int
	// retired remembers former regions, only to explain a failed Find.
	retired *Table
}

type space struct {
	kind   memreg.Kind
	device int
}

// node is a treap node, ordered by address, length and generation.
type node struct {
	region      *Region
	furthest    *Region // the subtree's best region by further
	addr, reach uint64  // where region starts and furthest ends
	left, right *node
	priority    uint32
}

// Len is the number of regions.
func (t *Table) Len() int { return t.n }

// Insert adds r.
func (t *Table) Insert(r *Region) {
	if t.roots == nil {
		t.roots = map[space]*node{}
	}
	s := space{r.Kind, r.Device}
	below, above := split(t.roots[s], r)
	t.roots[s] = join(join(below, (&node{region: r, addr: r.Addr, priority: rand.Uint32()}).update()), above)
	t.n++
}

// Remove takes out r, which must be in the table.
func (t *Table) Remove(r *Region) {
	s := space{r.Kind, r.Device}
	if t.roots[s] = remove(t.roots[s], r); t.roots[s] == nil {
		delete(t.roots, s)
	}
	t.n--
}

// Retire is Remove, except that FindRetired knows r until ClearRetired.
func (t *Table) Retire(r *Region) {
	t.Remove(r)
	if t.retired == nil {
		t.retired = new(Table)
	}
	t.retired.Insert(r)
}

// FindRetired is Find over the retired regions.
func (t *Table) FindRetired(kind memreg.Kind, device int, addr uint64) *Region {
	if t.retired == nil {
		return nil
	}
	return t.retired.Find(kind, device, addr)
}

// ClearRetired forgets the retired regions.
func (t *Table) ClearRetired() { t.retired = nil }

// Find returns the region that holds addr and reaches furthest past it, or nil.
func (t *Table) Find(kind memreg.Kind, device int, addr uint64) *Region {
	var best *Region
	for n := t.roots[space{kind, device}]; n != nil && n.reach > addr; {
		if n.addr > addr {
			n = n.left
			continue
		}
		if n.region.End() > addr {
			best = further(best, n.region)
		}
		if n.left != nil && n.left.reach > addr {
			best = further(best, n.left.furthest)
		}
		n = n.right
	}
	return best
}

// FindAnywhere is Find over every kind and device, to explain a failed Find.
func (t *Table) FindAnywhere(addr uint64) *Region {
	for s := range t.roots {
		if r := t.Find(s.kind, s.device, addr); r != nil {
			return r
		}
	}
	return nil
}

// Exact returns the oldest region that is exactly d, or nil.
func (t *Table) Exact(kind memreg.Kind, d memreg.Desc) *Region {
	var found *Region
	for n := t.roots[space{kind, d.Device}]; n != nil; {
		if n.region.Desc == d {
			found = n.region
		}
		if cmp.Or(cmp.Compare(n.region.Addr, d.Addr), cmp.Compare(n.region.Len, d.Len)) < 0 {
			n = n.right
		} else {
			n = n.left
		}
	}
	return found
}

// Overlapping yields the regions that share an address with d.
func (t *Table) Overlapping(kind memreg.Kind, d memreg.Desc) iter.Seq[*Region] {
	return func(yield func(*Region) bool) { t.roots[space{kind, d.Device}].visit(d, yield) }
}

// Aliasing is Overlapping for every device number. That of DRAM is only a label,
// so the same memory can be registered under several.
func (t *Table) Aliasing(kind memreg.Kind, d memreg.Desc) iter.Seq[*Region] {
	return func(yield func(*Region) bool) {
		for s, root := range t.roots {
			if s.kind == kind && (kind == memreg.DRAM || s.device == d.Device) && !root.visit(d, yield) {
				return
			}
		}
	}
}

// All yields every region, in address order within a kind and device.
func (t *Table) All() iter.Seq[*Region] {
	return func(yield func(*Region) bool) {
		for _, root := range t.roots {
			if !root.visit(memreg.Desc{Len: 1<<64 - 1}, yield) {
				return
			}
		}
	}
}

func (n *node) visit(d memreg.Desc, yield func(*Region) bool) bool {
	if n == nil || n.reach <= d.Addr {
		return true
	}
	if !n.left.visit(d, yield) {
		return false
	}
	if n.region.Addr >= d.End() {
		return true
	}
	return (!n.region.Overlaps(d) || yield(n.region)) && n.right.visit(d, yield)
}

func (n *node) best() *Region {
	if n == nil {
		return nil
	}
	return n.furthest
}

func (n *node) update() *node {
	n.furthest = further(further(n.left.best(), n.region), n.right.best())
	n.reach = n.furthest.End()
	return n
}

// further prefers the region that ends last, then the outer one, then the newer.
func further(a, b *Region) *Region {
	if a == nil || b != nil && (b.End() > a.End() || b.End() == a.End() && (b.Len > a.Len || b.Len == a.Len && b.Gen > a.Gen)) {
		return b
	}
	return a
}

func before(a, b *Region) bool {
	return cmp.Or(cmp.Compare(a.Addr, b.Addr), cmp.Compare(a.Len, b.Len), cmp.Compare(a.Gen, b.Gen)) < 0
}

func split(n *node, at *Region) (below, above *node) {
	if n == nil {
		return nil, nil
	}
	if before(n.region, at) {
		n.right, above = split(n.right, at)
		return n.update(), above
	}
	below, n.left = split(n.left, at)
	return below, n.update()
}

func join(below, above *node) *node {
	switch {
	case below == nil:
		return above
	case above == nil:
		return below
	case below.priority > above.priority:
		below.right = join(below.right, above)
		return below.update()
	}
	above.left = join(below, above.left)
	return above.update()
}

func remove(n *node, r *Region) *node {
	switch {
	case n.region == r:
		return join(n.left, n.right)
	case before(r, n.region):
		n.left = remove(n.left, r)
	default:
		n.right = remove(n.right, r)
	}
	return n.update()
}
