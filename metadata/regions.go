package metadata

import (
	"cmp"
	"iter"
	"slices"

	"github.com/ferryxfer/ferry/memreg"
)

// SetRegions records regions, each once, in the order of their registration.
// It reorders its argument.
func (m *Metadata) SetRegions(regions []*memreg.Region) {
	slices.SortFunc(regions, func(a, b *memreg.Region) int { return cmp.Compare(a.Gen, b.Gen) })
	regions = slices.Compact(regions)
	m.Regions = make([]Region, len(regions))
	for i, r := range regions {
		m.Regions[i] = Region{Range: RangeOf(r.Kind, r.Desc), Gen: r.Gen, Label: r.Label, Shared: r.Shared}
		if r.Kind == memreg.VRAM {
			if !slices.Contains(m.GPUs, r.GPU) {
				m.GPUs = append(m.GPUs, r.GPU)
			}
			m.Regions[i].GPU = slices.Index(m.GPUs, r.GPU)
		}
	}
}

// NewRegion makes a table entry from one of m.Regions.
func (m *Metadata) NewRegion(r Region) *memreg.Region {
	region := &memreg.Region{Desc: r.Range.Desc(), Kind: r.Range.Kind, Gen: r.Gen, Label: r.Label, Shared: r.Shared}
	if region.Kind == memreg.VRAM {
		region.GPU = m.GPUs[r.GPU]
	}
	return region
}

// Covered yields the regions of table that m speaks for: all of them, or those
// that overlap its scope. A region may come more than once.
func (m *Metadata) Covered(table *memreg.Table) iter.Seq[*memreg.Region] {
	if !m.Partial {
		return table.All()
	}
	return func(yield func(*memreg.Region) bool) {
		for _, scope := range m.Scope {
			for r := range table.Overlapping(scope.Kind, scope.Desc()) {
				if !yield(r) {
					return
				}
			}
		}
	}
}

// Lists reports whether m has the region of that generation.
func (m *Metadata) Lists(gen uint64) bool {
	_, found := slices.BinarySearchFunc(m.Regions, gen, func(r Region, gen uint64) int { return cmp.Compare(r.Gen, gen) })
	return found
}
