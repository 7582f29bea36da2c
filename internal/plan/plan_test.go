package plan

import (
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// tiled covers addresses 1000 to 3000 with adjacent regions, and nests some more.
func tiled(rng *rand.Rand) *region.Table {
	table := new(region.Table)
	add := func(addr, n uint64) {
		table.Insert(&region.Region{Region: backend.Region{Desc: memreg.Desc{Addr: addr, Len: min(n, 3000-addr)}, Gen: uint64(table.Len() + 1)}})
	}
	for at, n, most := uint64(1000), uint64(0), 1+rng.Uint64N(2000); at < 3000; at += n {
		n = 1 + rng.Uint64N(most)
		add(at, n)
	}
	for range 3 {
		add(1000+rng.Uint64N(2000), 1+rng.Uint64N(200))
	}
	return table
}

// bytePairs expands segments into the addresses that they join, in order.
func bytePairs(segs []backend.Segment) (pairs [][2]uint64) {
	for _, s := range segs {
		for i := range s.Len {
			pairs = append(pairs, [2]uint64{s.Local + i, s.Remote + i})
		}
	}
	return pairs
}

func TestPlansMoveExactlyTheirDescriptors(t *testing.T) {
	for seed := range uint64(300) {
		rng := rand.New(rand.NewPCG(seed, 0))
		size := rng.Uint64N(20)
		tables := [2]*region.Table{tiled(rng), tiled(rng)}
		var strided, listed [2]*Blocks
		var picked [2]memreg.List
		var indices [2][]int
		for side, table := range tables {
			var runs memreg.Runs
			var all memreg.List
			for range 1 + rng.IntN(4) {
				run := memreg.Run{Addr: 1000 + rng.Uint64N(1000), Len: size, Stride: size + rng.Uint64N(2), Count: 1 + rng.Uint64N(40)}
				runs.Runs = append(runs.Runs, run)
				for i := range run.Count {
					all.Descs = append(all.Descs, run.Block(i))
				}
			}
			var err error
			strided[side], err = NewStridedBlocks(runs, table)
			require.NoError(t, err)
			listed[side], err = NewBlocks(all, table)
			require.NoError(t, err)
			for i := 0; len(indices[side]) < 50; i = (i + 1) % len(all.Descs) {
				if rng.IntN(4) == 0 {
					i = rng.IntN(len(all.Descs))
				}
				indices[side], picked[side].Descs = append(indices[side], i), append(picked[side].Descs, all.Descs[i])
			}
		}
		var want []backend.Segment
		for i, d := range picked[0].Descs {
			want = append(want, backend.Segment{Local: d.Addr, Remote: picked[1].Descs[i].Addr, Len: d.Len})
		}
		verify := func(plan *Plan, err error) {
			require.NoError(t, err, "seed %d", seed)
			require.Equal(t, bytePairs(want), bytePairs(plan.Segments), "seed %d", seed)
			require.Equal(t, 50*size, plan.Bytes)
			for i, s := range plan.Segments {
				require.True(t, s.Len > 0 && plan.Local[s.L].Contains(s.Local, s.Len) && plan.Remote[s.R].Contains(s.Remote, s.Len))
				if before := plan.Segments[max(i-1, 0)]; before.L == s.L && before.R == s.R {
					require.False(t, before.Local+before.Len == s.Local && before.Remote+before.Len == s.Remote, "neighbours are merged")
				}
			}
			var cut []backend.Segment
			for cursor := (sched.Cursor{Rest: plan.Segments, Left: plan.Bytes}); cursor.Left > 0; {
				chunk, n := cursor.Next(make([]backend.Segment, 3), 17)
				require.Len(t, bytePairs(chunk), int(min(n, 17)))
				cut = append(cut, chunk...)
			}
			require.Equal(t, bytePairs(want), bytePairs(cut))
			plan.Recycle()
		}
		verify(New(xfer.Write, picked[0], picked[1], tables[0], tables[1]))
		verify(NewIndexed(xfer.Write, strided[0], indices[0], listed[1], indices[1]))
		verify(NewIndexed(xfer.Write, listed[0], indices[0], strided[1], indices[1]))
	}
}

func TestPreparing13MillionBlocksTakesLittleMemory(t *testing.T) {
	table, runs := paged(160, 81920, 256)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	blocks, err := NewStridedBlocks(runs, table)
	runtime.ReadMemStats(&after)
	require.NoError(t, err)
	assert.Equal(t, 13_107_200, blocks.Len())
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
}

func TestBadRunsAndIndices(t *testing.T) {
	table, runs := paged(1, 8, 16)
	base := runs.Runs[0].Addr
	for words, c := range map[string]struct {
		run      memreg.Run
		sentinel error
	}{
		"less than its length": {memreg.Run{Addr: base, Len: 16, Stride: 8, Count: 2}, xfer.ErrInvalid},
		"wraps":                {memreg.Run{Addr: base, Len: 16, Stride: 1 << 63, Count: 3}, xfer.ErrInvalid},
		"descriptor 8":         {memreg.Run{Addr: base, Len: 16, Stride: 16, Count: 1 << 30}, xfer.ErrNotRegistered},
		"takes the list past":  {memreg.Run{Addr: base, Count: xfer.MaxBlocks + 1}, xfer.ErrLimit},
	} {
		_, err := NewStridedBlocks(memreg.Runs{Runs: []memreg.Run{c.run}}, table)
		require.ErrorIs(t, err, c.sentinel)
		require.ErrorContains(t, err, words)
	}
	blocks, err := NewStridedBlocks(runs, table)
	require.NoError(t, err)
	for _, bad := range []int{-1, 8} {
		_, err = NewIndexed(xfer.Read, blocks, []int{0, 1, 2}, blocks, []int{0, 1, bad})
		require.ErrorIs(t, err, xfer.ErrInvalid)
		require.ErrorContains(t, err, "at position 2")
	}
}
