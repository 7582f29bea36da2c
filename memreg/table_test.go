package memreg_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/memreg"
)

func TestTableAgreesWithAScan(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	random := func() memreg.Desc {
		return memreg.Desc{Addr: rng.Uint64N(300), Len: 1 + rng.Uint64N(1+rng.Uint64N(60)), Device: rng.IntN(2)}
	}
	var table memreg.Table
	var all []*memreg.Region
	for gen := range uint64(4000) {
		if i := rng.IntN(80); i < len(all) {
			table.Remove(all[i])
			all = slices.Delete(all, i, i+1)
		} else {
			all = append(all, &memreg.Region{Desc: random(), Gen: gen})
			table.Insert(all[len(all)-1])
		}
		require.Equal(t, len(all), table.Len())

		d := random()
		var overlapping []*memreg.Region
		var exact *memreg.Region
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

func TestContainsDoesNotWrap(t *testing.T) {
	d := memreg.Desc{Addr: 100, Len: 10}
	assert.True(t, d.Contains(100, 10))
	assert.False(t, d.Contains(101, 10))
	assert.False(t, d.Contains(99, 1))
	assert.False(t, d.Contains(105, 1<<64-3))
}

func TestParseKind(t *testing.T) {
	for text, want := range map[string]memreg.Kind{"VRAM": memreg.VRAM, " cuda": memreg.VRAM, "dram": memreg.DRAM, "CPU": memreg.DRAM} {
		kind, err := memreg.ParseKind(text)
		require.NoError(t, err)
		assert.Equal(t, want, kind)
	}
	_, err := memreg.ParseKind("disk")
	assert.ErrorContains(t, err, `"disk"`)
}

func TestForgetReleasesNewestFirst(t *testing.T) {
	var r memreg.Region
	var released []string
	for _, key := range []string{"a", "b", "a"} {
		r.Keep(key, len(released), func() { released = append(released, key) })
	}
	assert.Equal(t, 0, r.Kept("a"), "the first value stands")
	r.Forget()
	assert.Equal(t, []string{"a", "b", "a"}, released)
	assert.Nil(t, r.Kept("a"))
}
