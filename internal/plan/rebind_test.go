package plan

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func TestRebindUsesOnlyRegistrationsThatCoexisted(t *testing.T) {
	const droppedAt = 5
	type registration struct{ addr, n, gen uint64 }
	add := func(table *region.Table, g registration) *region.Region {
		r := &region.Region{Region: backend.Region{Desc: memreg.Desc{Addr: g.addr, Len: g.n}, Gen: g.gen}}
		table.Insert(r)
		return r
	}
	list := memreg.List{Descs: []memreg.Desc{{Addr: 110, Len: 80}}}
	for name, c := range map[string]struct {
		others []registration
		gens   []uint64 // that stand in, or nil if the plan is stale
	}{
		"nothing":            {nil, nil},
		"an outer one":       {[]registration{{0, 1000, 2}}, []uint64{2}},
		"two halves":         {[]registration{{100, 60, 2}, {150, 50, droppedAt}}, []uint64{2, droppedAt}},
		"a gap":              {[]registration{{100, 49, 2}, {150, 50, 3}}, nil},
		"a later one":        {[]registration{{100, 100, droppedAt + 1}}, nil},
		"half of it later":   {[]registration{{100, 50, 2}, {150, 50, droppedAt + 1}}, nil},
		"a wider, later one": {[]registration{{100, 90, 2}, {0, 1000, droppedAt + 1}}, []uint64{2}},
	} {
		for side, where := range []string{"local", "remote"} {
			t.Run(name+"/"+where, func(t *testing.T) {
				var tables [2]region.Table
				add(&tables[1-side], registration{100, 100, 1})
				old := add(&tables[side], registration{100, 100, 1})
				p, err := New(xfer.Write, list, list, &tables[0], &tables[1])
				require.NoError(t, err)
				for _, other := range c.others {
					add(&tables[side], other)
				}
				old.LiveAt.Store(droppedAt)
				old.Gate.Close()
				tables[side].Remove(old)
				require.False(t, p.Live())

				next, err := p.Rebind(&tables[0], &tables[1])
				if c.gens == nil {
					assert.ErrorIs(t, err, xfer.ErrStale)
					return
				}
				require.NoError(t, err)
				var gens []uint64
				for _, r := range [][]*backend.Region{next.Local, next.Remote}[side] {
					gens = append(gens, r.Gen)
				}
				assert.Equal(t, c.gens, gens)
				assert.True(t, next.Live())
				assert.Equal(t, bytePairs(p.Segments), bytePairs(next.Segments))
				assert.Equal(t, []any{p.Bytes, p.Descs}, []any{next.Bytes, next.Descs})
			})
		}
	}
}
