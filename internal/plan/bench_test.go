package plan

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// paged is a cache of equal regions, one run each.
func paged(regions int, blocks, size uint64) (*region.Table, memreg.Runs) {
	table, runs := new(region.Table), memreg.Runs{}
	for i := range uint64(regions) {
		d := memreg.Desc{Addr: (i + 1) << 40, Len: blocks * size}
		table.Insert(&region.Region{Region: backend.Region{Desc: d, Gen: i + 1}})
		runs.Runs = append(runs.Runs, memreg.Run{Addr: d.Addr, Len: size, Stride: size, Count: blocks})
	}
	return table, runs
}

func BenchmarkPrepare13MillionBlocks(b *testing.B) {
	table, runs := paged(160, 81920, 256)
	b.ReportAllocs()
	for b.Loop() {
		if _, err := NewStridedBlocks(runs, table); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkPlan(b *testing.B) {
	const n = 16384
	for name, regions := range map[string]int{"OneRegion": 1, "160RegionsAtRandom": 160} {
		table, runs := paged(regions, 2*n, 512)
		blocks, err := NewStridedBlocks(runs, table)
		require.NoError(b, err)
		rng := rand.New(rand.NewPCG(1, 1))
		indices := [2][]int{rng.Perm(blocks.Len())[:n], rng.Perm(blocks.Len())[:n]}
		var lists [2]memreg.List
		for side := range lists {
			for _, i := range indices[side] {
				lists[side].Descs = append(lists[side].Descs, runs.Runs[i/(2*n)].Block(uint64(i%(2*n))))
			}
		}
		for method, build := range map[string]func() (*Plan, error){
			"Indexed": func() (*Plan, error) {
				return NewIndexed(xfer.Read, blocks, indices[0], blocks, indices[1])
			},
			"Lists": func() (*Plan, error) { return New(xfer.Read, lists[0], lists[1], table, table) },
		} {
			b.Run(name+"/"+method, func(b *testing.B) {
				for b.Loop() {
					plan, err := build()
					if err != nil {
						b.Fatal(err)
					}
					plan.Recycle()
				}
				b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/block")
			})
		}
	}
}
