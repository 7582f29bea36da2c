package backendtest

import (
	"errors"
	"sync"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func shapes(p subject) {
	const size = 6 * mib
	local, remote := p.Buffers(size)
	for name, spans := range map[string][]cluster.Span{
		"one byte":        {{size - 1, 0, 1}},
		"a page":          {{4096, 8192, 4096}},
		"misaligned":      {{3, 13, 70001}},
		"everything":      cluster.Whole(local),
		"large and odd":   {{1, 7, size - 9}},
		"pages":           cluster.Scattered(1, size, 4*kib, 900, cluster.Fixed(4*kib)),
		"KV blocks":       cluster.Scattered(2, size, 32*kib, 100, cluster.Fixed(32*kib)),
		"tiny":            cluster.Scattered(3, size, 96, 45000, cluster.UpTo(64)),
		"mixed":           cluster.Scattered(4, size, 100*kib, 60, cluster.UpTo(99*kib)),
		"few":             cluster.Scattered(5, size, 300, 7, cluster.UpTo(290)),
		"large and small": {{0, 64, 100}, {4096, 4097, 5 * mib}, {size - 50, size - 40, 33}},
		"with empty ones": {{0, 0, 0}, {10, 20, 30}, {size, size, 0}},
	} {
		for _, op := range cluster.BothOps {
			p.T.Log(name, op)
			if path := p.Move(op, local, remote, spans); name != "tiny" { // which is packed by choice
				require.Equal(p.T, p.fallback, path.Fallback, path.Reason)
			}
		}
	}
	local.RequireUntouched()
	remote.RequireUntouched()
}

// One byte under, at and over each size at which a staged copy changes its way.
func stagingSizes(p subject) {
	local, remote := p.Buffers(4*mib + 2)
	for i, size := range []uint64{16 * kib, 64 * kib, 128 * kib, 256 * kib, 512 * kib, 2 * mib, 4 * mib} {
		for delta := range uint64(3) {
			p.Move(cluster.BothOps[(i+int(delta))%2], local, remote, []cluster.Span{{1, 0, size + delta - 1}})
		}
	}
}

func preparedLists(p subject) {
	const block, count = 1000, 512
	local, remote := p.Buffers(3 * block * count)
	ours := must(p.PrepStridedDlist(agent.Local, memreg.Runs{Kind: local.Kind, Runs: []memreg.Run{
		{Addr: local.Descs[0].Addr, Len: block, Stride: block, Count: count / 2},
		{Addr: local.Descs[0].Addr + block*count, Len: block, Stride: 3 * block, Count: count / 2},
	}}))
	var all []cluster.Span
	for i := range uint64(count) {
		all = append(all, cluster.Span{0, i * block, block})
	}
	_, list := cluster.Lists(local, remote, all)
	theirs := must(p.PrepXferDlist(p.Target.Name, list))
	require.Equal(p.T, count, ours.Len())

	for _, op := range cluster.BothOps {
		req := must(p.MakeXferReq(op, ours, []int{4, 5, 6, 300, 511}, theirs, []int{10, 11, 12, 0, 13}))
		for range 3 {
			p.Run(req)
			cluster.RequireMoved(op, local, remote, []cluster.Span{{4000, 10000, 3000}, {(512 + 3*44) * block, 0, block}, {(512 + 3*255) * block, 13000, block}})
		}
		telemetry := must(p.GetXferTelemetry(req))
		require.Equal(p.T, [3]int{5000, 5, 3}, [3]int{int(telemetry.Bytes), telemetry.Descs, telemetry.Segments})
		require.Positive(p.T, telemetry.Duration)
		require.LessOrEqual(p.T, telemetry.Post, telemetry.Duration)
		require.Positive(p.T, must(p.EstimateXferCost(cluster.Deadline(p.T), req)))
	}

	req := must(p.MakeXferReq(xfer.Write, ours, []int{1}, theirs, []int{2}))
	p.ReleaseDlist(theirs)
	_, err := p.MakeXferReq(xfer.Write, ours, []int{1}, theirs, []int{2})
	cluster.RequireTyped(p.T, err, xfer.ErrInvalid, "released")
	p.Run(req)
	cluster.RequireMoved(xfer.Write, local, remote, []cluster.Span{{block, 2 * block, block}})
}

func doneMeansLanded(p subject) {
	local, remote := p.Buffers(2_400_000)
	req := p.Create(xfer.Write, local, remote, cluster.Whole(local))
	for range 5 {
		sent := local.Seed
		p.Run(req)
		local.Refill()
		remote.RequireCopyOf(sent)
	}
}

func concurrentRequests(p subject) {
	const size = 8 * mib
	local, remote := p.Buffers(size)
	spans := cluster.Scattered(9, size, 16*kib, 512, cluster.UpTo(16*kib))
	for _, op := range cluster.BothOps {
		var wg sync.WaitGroup
		for first, n := 0, 1; first < len(spans); first, n = first+n, n%31+2 {
			req := p.Create(op, local, remote, spans[first:min(first+n, len(spans))])
			wg.Go(func() { assert.NoError(p.T, errors.Join(p.Outcome(req), p.Outcome(req), p.ReleaseXferReq(req))) })
		}
		wg.Wait()
		cluster.RequireMoved(op, local, remote, spans)
	}
}
