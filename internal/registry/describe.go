package registry

import (
	"cmp"
	"slices"

	"github.com/ferryxfer/ferry/internal/plan"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
)

// Describe fills in md's Seq and regions: all of them, or those that overlap
// scope. Storage is left out, since peers cannot reach it.
func (g *Registry) Describe(md *metadata.Metadata, scope *memreg.List) error {
	regions, err := g.snapshot(md, scope)
	slices.SortFunc(regions, func(a, b *region.Region) int { return cmp.Compare(a.Gen, b.Gen) })
	md.Regions = make([]metadata.Region, 0, len(regions))
	for _, r := range slices.Compact(regions) {
		described := metadata.Region{Range: metadata.RangeOf(r.Kind, r.Desc), Gen: r.Gen, Label: r.Label, Shared: r.Shared}
		if r.Kind == memreg.VRAM {
			if !slices.Contains(md.GPUs, r.GPU) {
				md.GPUs = append(md.GPUs, r.GPU)
			}
			described.GPU = slices.Index(md.GPUs, r.GPU)
		}
		if r.Kind.Valid() {
			md.Regions = append(md.Regions, described)
		}
	}
	return err
}

func (g *Registry) snapshot(md *metadata.Metadata, scope *memreg.List) ([]*region.Region, error) {
	g.Live.RLock()
	defer g.Live.RUnlock()
	if md.Seq, md.Partial = g.seq, scope != nil; md.Partial {
		if err := plan.CheckList(*scope, &g.Live.Table); err != nil {
			return nil, err
		}
		for _, d := range scope.Descs {
			if d.Len > 0 {
				md.Scope = append(md.Scope, metadata.RangeOf(scope.Kind, d))
			}
		}
	}
	return slices.Collect(g.Live.CoveredBy(md)), nil
}
