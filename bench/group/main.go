// Group times package group among processes on this host. Rank 0 prints medians.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/examples/ranks"
	"github.com/ferryxfer/ferry/group"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

var (
	size   = flag.Int("ranks", 2, "the number of processes, at least 2")
	memory = flag.String("memory", "dram", "dram or vram")
)

const largest = 64 << 20

type member struct {
	*group.Group
	ctx context.Context
}

func main() {
	flag.Parse()
	kind := ranks.Must(memreg.ParseKind(*memory))
	var pools [2]memreg.List
	for i := 0; i < len(pools) && os.Getenv("RANK") != ""; i++ {
		var err error
		pools[i], _, err = rawmem.Alloc(kind, max(largest, uint64(*size)*largest/4), 0) // this starts CUDA
		ranks.Check(err)
	}
	started := time.Now()
	ranks.Run(*size, func(ctx context.Context, g *group.Group) {
		m := member{g, ctx}
		for _, pool := range pools {
			ranks.Check(g.Agent().RegisterMem(pool))
		}
		ranks.Check(g.AllToAllV(ctx, m.parts(pools[0], 8), m.parts(pools[1], 8)))
		m.reportStart(started, time.Now())
		ranks.Check(rawmem.Fill(kind, pools[0].Descs[0], rawmem.Pattern(uint64(g.Rank()))))

		other := 1 - g.Rank()
		m.report("notification round trip", 2000, 1, func() {
			m.inTurns(func() error { return g.Signal(other) }, func() error { return g.WaitSignal(ctx, other) })
		})
		for _, n := range []uint64{4 << 10, 1 << 20, 16 << 20, largest} {
			iters := int(min(1000, max(20, 256<<20/n)))
			m.timePair(pools[0].Slice(0, n), pools[1].Slice(0, n), iters)
			if n < largest {
				send, recv := m.parts(pools[0], n), m.parts(pools[1], n)
				m.report(fmt.Sprint("all-to-all ", n), iters, 1, func() { ranks.Check(g.AllToAllV(ctx, send, recv)) })
				ranks.Check(rawmem.Check(kind, recv[0].Descs[0], func(dst []byte, at uint64) { rawmem.Pattern(0)(dst, at+uint64(g.Rank())*n) }))
			}
		}
		if kind == memreg.VRAM {
			s := ranks.Must(g.Rendezvous(ctx, ranks.Must(g.Alloc(kind, largest, 0)).List))
			method := ranks.Must(s.AllReduce(ctx, group.BFloat16, 0))
			m.report(fmt.Sprint("all-reduce ", largest, " by ", method), 20, 1, func() { ranks.Must(s.AllReduce(ctx, group.BFloat16, 0)) })
		}
	})
}

func (m member) parts(pool memreg.List, n uint64) (parts []memreg.List) {
	for rank := range uint64(m.Size()) {
		parts = append(parts, pool.Slice(rank*n, n))
	}
	return parts
}

// share gives every member the root's value.
func share[T any](m member, root int, v T) T {
	buf := make([]byte, 64<<10)
	ranks.Check(json.NewEncoder(bytes.NewBuffer(buf[:0])).Encode(v))
	ranks.Check(m.Broadcast(m.ctx, root, ranks.Must(m.Agent().RegisterBytes(buf))))
	ranks.Check(json.NewDecoder(bytes.NewReader(buf)).Decode(&v))
	return v
}

// reportStart measures from when the last process was ready to when the last had exchanged with every other.
func (m member) reportStart(started, ended time.Time) {
	var starts, ends []int64
	for rank := range m.Size() {
		times := share(m, rank, [2]int64{started.UnixMicro(), ended.UnixMicro()})
		starts, ends = append(starts, times[0]), append(ends, times[1])
	}
	m.print("join and first all-to-all", float64(slices.Max(ends)-slices.Max(starts)))
}

// inTurns has rank 0 send and then receive, and rank 1 do the reverse.
func (m member) inTurns(steps ...func() error) {
	for i := 0; i < 2 && m.Rank() < 2; i++ {
		ranks.Check(steps[(i+m.Rank())%2]())
	}
}

// timePair times messages from rank 0 to rank 1, and then the same as one-sided writes.
func (m member) timePair(out, in memreg.List, iters int) {
	n, a, other := out.Descs[0].Len, m.Agent(), 1-m.Rank()
	send, recv := func() error { return m.Send(other, 0, out).Wait(m.ctx) }, func() error { return m.Recv(other, 0, in).Wait(m.ctx) }
	m.report(fmt.Sprint("send/recv ", n), iters, 2, func() { m.inTurns(send, recv) })
	m.report(fmt.Sprint("  one way only ", n), iters, 1, func() {
		if m.Rank() < 2 {
			ranks.Check([]func() error{send, recv}[m.Rank()]())
		}
	})
	theirs := share(m, 1, in)
	m.report(fmt.Sprint("  one-sided write ", n), iters, 1, func() {
		if m.Rank() == 0 {
			req := ranks.Must(a.CreateXferReq(xfer.Write, out, theirs, m.Name(1)))
			ranks.Check(errors.Join(a.PostXferReq(req), req.Wait(m.ctx), a.ReleaseXferReq(req)))
		}
	})
}

func (m member) report(name string, iters, each int, once func()) {
	var times []time.Duration
	for range iters {
		start := time.Now()
		once()
		times = append(times, time.Since(start))
	}
	ranks.Check(m.Barrier(m.ctx))
	slices.Sort(times)
	m.print(name, float64(times[iters/2])/1e3/float64(each))
}

func (m member) print(name string, micros float64) {
	if m.Rank() == 0 {
		fmt.Printf("%-32s %10.1f µs\n", name, micros)
	}
}
