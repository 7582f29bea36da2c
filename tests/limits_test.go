package tests

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// zeros is a slice that costs no memory.
func zeros[T any](n int) []T {
	mem := must(unix.Mmap(-1, 0, n*int(unsafe.Sizeof(*new(T))), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	return unsafe.Slice((*T)(unsafe.Pointer(&mem[0])), n)
}

// overLimits runs with 128 MiB to spare, which is less than accepting any of these would take.
var overLimits = cluster.Define("over the limits", func(h *cluster.Host, _ none) (outcomes []cluster.Message, _ error) {
	pages := must(strconv.ParseUint(strings.Fields(string(must(os.ReadFile("/proc/self/statm"))))[5], 10, 64))
	limit := pages*uint64(os.Getpagesize()) + 128*mib
	check(unix.Setrlimit(unix.RLIMIT_DATA, &unix.Rlimit{Cur: limit, Max: limit}))

	descs, indices := memreg.List{Descs: zeros[memreg.Desc](xfer.MaxDescs + 1)}, zeros[int](xfer.MaxDescs+1)
	local, remote := must(h.PrepXferDlist(agent.Local, memreg.List{})), must(h.PrepXferDlist(h.Name(), memreg.List{}))
	only := func(_ any, err error) error { return err }
	for _, err := range []error{
		only(h.CreateXferReq(xfer.Read, descs, descs, h.Name())),
		only(h.MakeXferReq(xfer.Read, local, indices, remote, indices)),
		h.RegisterMem(memreg.List{Descs: descs.Descs[:xfer.MaxRegions+1]}),
		h.GenNotif(h.Name(), zeros[byte](1<<30)),
		only(h.LoadRemoteMD(zeros[byte](metadata.MaxSize + 1))),
	} {
		outcomes = append(outcomes, cluster.Message{})
		outcomes[len(outcomes)-1].SetError(err)
	}
	return outcomes, nil
})

// loadAbsentPeers takes up n places with peers that do not exist.
var loadAbsentPeers = cluster.Command("load absent peers", func(h *cluster.Host, n int) (err error) {
	var card metadata.Card
	for i := 0; i < n && err == nil; i++ {
		card.Name = strconv.Itoa(i)
		copy(card.Incarnation[:], card.Name)
		_, err = h.LoadRemoteMD(metadata.Encode(&metadata.Metadata{Card: card}))
	}
	return err
})

func TestPastTheLimits(t *testing.T) {
	for _, outcome := range overLimits.On(cluster.NewNode(t, "capped", cluster.Setup{Child: true}), none{}) {
		cluster.RequireTyped(t, outcome.Err(), xfer.ErrLimit, "the most is")
	}

	hub := cluster.NewNode(t, "hub", cluster.Setup{})
	loadAbsentPeers.On(hub, xfer.MaxPeers)
	cluster.RequireTyped(t, loadAbsentPeers.Err(hub, 2*xfer.MaxPeers), xfer.ErrLimit, "at most 4096 peers")
}

func TestSixteenMillionDescriptors(t *testing.T) {
	n := scaled(1 << 24)
	eachRoute(t, []cluster.Route{hostRoute, gpuRoute, {Backend: "tcp"}}, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(2 * uint64(n))
		// Neighbours on one side only, so that nothing merges.
		ours := must(p.PrepStridedDlist(agent.Local, memreg.Runs{Kind: r.Local, Runs: []memreg.Run{{Addr: local.Descs[0].Addr, Len: 1, Stride: 1, Count: uint64(n)}}}))
		theirs := must(p.PrepStridedDlist("target", memreg.Runs{Kind: r.Remote, Runs: []memreg.Run{{Addr: remote.Descs[0].Addr, Len: 1, Stride: 2, Count: uint64(n)}}}))
		indices := make([]int, n)
		for i := range indices {
			indices[i] = i
		}
		req := p.Run(must(p.MakeXferReq(xfer.Read, ours, indices, theirs, indices)))
		require.Equal(t, n, must(p.GetXferTelemetry(req)).Segments)
		require.NoError(t, rawmem.Check(r.Local, local.Descs[0].Slice(0, uint64(n)), func(dst []byte, offset uint64) {
			source := make([]byte, 2*len(dst))
			rawmem.Pattern(remote.Seed)(source, 2*offset)
			for i := range dst {
				dst[i] = source[2*i]
			}
		}))
	})
}

// withRegions registers n regions, loads them, reads from all in one request, and deregisters them.
func withRegions(t testing.TB, n int) {
	us, target := cluster.NewNode(t, "initiator", cluster.Setup{}), cluster.NewNode(t, "target", cluster.Setup{})
	defer us.Close()
	defer target.Close()
	local, remote := cluster.Registered(us, cluster.AllocArgs{Size: 8 * uint64(n)}), cluster.NewBuffer(target, cluster.AllocArgs{Size: 8 * uint64(n)})
	spans := make([]cluster.Span, n)
	for i := range uint64(n) {
		spans[i] = cluster.Span{8 * i, 8 * i, 8}
	}
	l, regions := cluster.Lists(local, remote, spans)
	cluster.Register.On(target, regions)
	cluster.LoadMD.On(us, cluster.GetMD.On(target, none{}))
	cluster.Wait.On(us, cluster.Post.On(us, cluster.PostArgs{Op: xfer.Read, Local: l, Remote: regions, Peer: "target"}))
	local.RequireCopyOf(remote.Seed)
	cluster.Deregister.On(target, regions)
}

func TestAMillionRegions(t *testing.T) { withRegions(t, scaled(1<<20)) }

func BenchmarkRegions(b *testing.B) {
	for _, n := range []int{10_000, 100_000} {
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			for b.Loop() {
				withRegions(b, n)
			}
			b.ReportMetric(float64(b.Elapsed())/1e3/float64(b.N*n), "µs/region")
		})
	}
}

// withPeers has n agents write to a hub, and returns what each then costs it.
func withPeers(t testing.TB, backend string, n int) (bytesEach uint64) {
	config := agent.Config{Backends: []string{backend}}
	hub := cluster.NewNode(t, "hub", cluster.Setup{Config: config, Child: true})
	defer hub.Close()
	memory := cluster.Registered(hub, cluster.AllocArgs{Size: 8 * uint64(n)})
	blob, before := cluster.GetMD.On(hub, none{}), measure.On(hub, none{})
	source := make([]byte, 8*n)
	rawmem.Pattern(0)(source, 0)
	for i := range n {
		a := must(agent.New(strconv.Itoa(i), config))
		defer func() { assert.NoError(t, a.Close()) }()
		req := must(a.CreateXferReq(xfer.Write, must(a.RegisterBytes(source[8*i:][:8])), memory.Slice(8*uint64(i), 8), must(a.LoadRemoteMD(blob)), xfer.WithNotif([]byte{})))
		require.NoError(t, errors.Join(a.PostXferReq(req), cluster.Within(cluster.Patience, req.Wait)))
	}
	skipNotifs.On(hub, n)
	memory.RequireCopyOf(0)
	return (measure.On(hub, none{}).Heap - before.Heap) / uint64(n)
}

func TestAThousandPeers(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		assert.Less(t, withPeers(t, backend, scaled(1024)), uint64(256*kib), backend)
	}
}

func BenchmarkPeers(b *testing.B) {
	for _, backend := range []string{"shm", "tcp"} {
		for _, n := range []int{25, 250} {
			b.Run(fmt.Sprint(backend, "/", n), func(b *testing.B) {
				for b.Loop() {
					b.ReportMetric(float64(withPeers(b, backend, n))/kib, "KiB/peer")
				}
				b.ReportMetric(float64(b.Elapsed())/1e6/float64(b.N*n), "ms/peer")
			})
		}
	}
}
