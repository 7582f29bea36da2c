package xfer_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// paged is a cache of equal regions, one run each.
func paged(regions int, blocks, size uint64) (*memreg.Table, memreg.Runs) {
	table, runs := new(memreg.Table), memreg.Runs{}
	for i := range uint64(regions) {
		d := memreg.Desc{Addr: (i + 1) << 40, Len: blocks * size}
		table.Insert(&memreg.Region{Desc: d, Gen: i + 1})
		runs.Runs = append(runs.Runs, memreg.Run{Addr: d.Addr, Len: size, Stride: size, Count: blocks})
	}
	return table, runs
}

func BenchmarkPrepare13MillionBlocks(b *testing.B) {
	table, runs := paged(160, 81920, 256)
	b.ReportAllocs()
	for b.Loop() {
		if _, err := xfer.NewStridedBlocks(runs, table); err != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkPlan(b *testing.B) {
	const n = 16384
	for name, regions := range map[string]int{"OneRegion": 1, "160RegionsAtRandom": 160} {
		table, runs := paged(regions, 2*n, 512)
		blocks, err := xfer.NewStridedBlocks(runs, table)
		require.NoError(b, err)
		rng := rand.New(rand.NewPCG(1, 1))
		indices := [2][]int{rng.Perm(blocks.Len())[:n], rng.Perm(blocks.Len())[:n]}
		var lists [2]memreg.List
		for side := range lists {
			for _, i := range indices[side] {
				lists[side].Descs = append(lists[side].Descs, runs.Runs[i/(2*n)].Block(uint64(i%(2*n))))
			}
		}
		for method, build := range map[string]func() (*xfer.Plan, error){
			"Indexed": func() (*xfer.Plan, error) {
				return xfer.NewIndexedPlan(xfer.Read, blocks, indices[0], blocks, indices[1])
			},
			"Lists": func() (*xfer.Plan, error) { return xfer.NewPlan(xfer.Read, lists[0], lists[1], table, table) },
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
