package region_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
)

func TestTableAgreesWithAScan(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	random := func() memreg.Desc {
		return memreg.Desc{Addr: rng.Uint64N(300), Len: 1 + rng.Uint64N(1+rng.Uint64N(60)), Device: rng.IntN(2)}
	}
	var table region.Table
	var all []*region.Region
	for gen := range uint64(4000) {
		if i := rng.IntN(80); i < len(all) {
			table.Remove(all[i])
			all = slices.Delete(all, i, i+1)
		} else {
			all = append(all, &region.Region{Region: backend.Region{Desc: random(), Gen: gen}})
			table.Insert(all[len(all)-1])
		}
		require.Equal(t, len(all), table.Len())

		d := random()
		var overlapping []*region.Region
		var exact *region.Region
		var reach uint64
		for _, r := range slices.Backward(all) {
			if r.Device != d.Device || !r.Overlaps(d) {
				continue
			}
			if overlapping = append(overlapping, r); r.Contains(d.Addr, 1) {
				reach = max(reach, r.End())
			}
			if r.Desc == d {
				exact = r
			}
		}
		require.ElementsMatch(t, overlapping, slices.Collect(table.Overlapping(memreg.DRAM, d)))
		require.Same(t, exact, table.Exact(memreg.DRAM, d))
		if found := table.Find(memreg.DRAM, d.Device, d.Addr); reach == 0 {
			require.Nil(t, found)
		} else {
			require.True(t, found.Contains(d.Addr, reach-d.Addr))
		}
		require.Nil(t, table.Find(memreg.VRAM, d.Device, d.Addr))
	}
}
