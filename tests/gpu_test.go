package tests

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

var gpuRoute = cluster.Route{Backend: "nvlink", Local: vram, Remote: vram}

func with(r cluster.Route, change func(*cluster.Route)) cluster.Route {
	change(&r)
	return r
}

var gpuInProcess = with(gpuRoute, func(r *cluster.Route) { r.InProcess = true })

// With no settings, reads and writes take the same direct path.
func TestDefaultGPUPaths(t *testing.T) {
	for _, c := range []struct {
		cluster.Route
		detail string
	}{
		{gpuRoute, "CUDA IPC, on one GPU"},
		{gpuInProcess, "within the process, on one GPU"},
		{with(gpuRoute, func(r *cluster.Route) { r.Source = cluster.VMM }), "CUDA VMM file descriptors, on one GPU"},
		{cluster.Route{Backend: "nvlink", Remote: vram}, "CUDA IPC"},
		{cluster.Route{Backend: "nvlink", Local: vram, Source: cluster.FromAlloc}, "pinned host memory over PCIe"},
		{cluster.Route{Backend: "nvlink", Local: vram, InProcess: true}, "pinned host memory over PCIe"},
	} {
		t.Run(c.String(), func(t *testing.T) {
			p := cluster.NewPair(t, c.Route, allBackends)
			const size = 40 * mib
			local, remote := p.Buffers(size)
			for mechanism, spans := range map[string][]cluster.Span{
				"copy engine":   {{mib + 1, mib + 3, size - 2*mib}},
				"gather kernel": cluster.Scattered(1, size, 32*kib, 512, cluster.Fixed(32*kib)),
			} {
				write, read := p.Move(xfer.Write, local, remote, spans), p.Move(xfer.Read, local, remote, spans)
				assert.Equal(t, write, read)
				assert.Contains(t, write.Mechanism, mechanism+", "+c.detail)
				assert.False(t, write.Fallback)
			}
		})
	}
}

func TestOrdinaryHostMemoryOfThePeer(t *testing.T) {
	p := cluster.NewPair(t, cluster.Route{Backend: "nvlink", Local: vram}, allBackends)
	local, remote := p.Buffers(41 * mib)
	for _, op := range cluster.BothOps {
		for _, spans := range [][]cluster.Span{{{1, 2, 40*mib + 3}}, cluster.Scattered(1, 41*mib, 128, 300_000, func(rng *rand.Rand) uint64 { return 100 + rng.Uint64N(28) })} {
			path := p.Move(op, local, remote, spans)
			assert.Contains(t, path.Mechanism, "GPU window")
			assert.False(t, path.Fallback)
		}
	}
}

func TestShortCopiesNeedNoHelpFromTheOwner(t *testing.T) {
	p := cluster.NewPair(t, cluster.Route{Backend: "nvlink", Local: vram}, allBackends)
	local, remote := p.Buffers(mib)
	p.Move(xfer.Write, local, remote, []cluster.Span{{0, 0, 1}})
	p.Target.Stop()
	var requests []*agent.Request
	var all []cluster.Span
	for i := range uint64(50) { // more than can be in flight
		spans := []cluster.Span{{i * 16 * kib, i*20*kib + 1, 4 * kib}, {i*16*kib + 5*kib, i*20*kib + 9*kib, 3 + i}}
		requests, all = append(requests, p.Post(p.Create(xfer.Write, local, remote, spans))), append(all, spans...)
	}
	for _, req := range requests {
		require.NoError(t, req.Wait(cluster.Deadline(t)))
		assert.Equal(t, "process_vm_writev, staged through pinned host memory", req.Path().Mechanism)
	}
	p.Target.Resume()
	cluster.RequireMoved(xfer.Write, local, remote, all)
}

func TestKernelCopiesEveryAlignment(t *testing.T) {
	p := cluster.NewPair(t, gpuInProcess)
	var spans []cluster.Span
	var at uint64
	for _, n := range []uint64{1, 15, 16, 17, 31, 32, 33, 47, 48, 49, 127, 1023, 4095, 4097, 9000} {
		for i := range uint64(256) {
			spans = append(spans, cluster.Span{at + i%16, at + i/16, n})
			at += (n + 47) &^ 15
		}
	}
	local, remote := p.Buffers(at)
	for _, n := range []int{256 * 10, 256 * 12, len(spans)} { // short, middling and long pieces take different teams
		p.Move(xfer.Write, local, remote, spans[:n])
	}
	p.Move(xfer.Read, local, remote, []cluster.Span{{at - 333, 0, 333}, {0, at - 777, 777}}) // to the very ends
}

func TestListsLongerThanOneLaunch(t *testing.T) {
	p := cluster.NewPair(t, gpuRoute)
	local, remote := p.Buffers(16 * mib)
	spans := cluster.Scattered(1, 16*mib, 40, 400_000, cluster.UpTo(38))
	var requests []*agent.Request
	for _, part := range [][]cluster.Span{spans[:50_000], spans[50_000:300_000], spans[300_000:340_000], spans[340_000:]} {
		requests = append(requests, p.Create(xfer.Write, local, remote, part))
	}
	for range 2 {
		for _, req := range requests {
			p.Post(req)
		}
		for _, req := range requests {
			require.NoError(t, req.Wait(cluster.Deadline(t)))
		}
		cluster.RequireMoved(xfer.Write, local, remote, spans)
	}
}

func TestScatteredListIsOneLaunch(t *testing.T) {
	needFake(t)
	p := cluster.NewPair(t, gpuRoute)
	local, remote := p.Buffers(64 * mib)
	req := p.Run(p.Create(xfer.Write, local, remote, cluster.Scattered(1, 64*mib, 2*kib, 32768, cluster.Fixed(kib))))
	launches, copies := cluster.Fake.Launches.Load(), cluster.Fake.Copies.Load()
	p.Run(req)
	assert.Equal(t, launches+1, cluster.Fake.Launches.Load())
	assert.Equal(t, copies, cluster.Fake.Copies.Load())
	assert.LessOrEqual(t, cluster.Fake.MostBlocks.Load(), int64(cluster.Fake.Devices()[0].SMs/2))
}

func TestUnexportableMemoryFallsBackAloud(t *testing.T) {
	p := cluster.NewPair(t, with(gpuRoute, func(r *cluster.Route) { r.Source = cluster.PrivateVMM }), allBackends)
	local, remote := p.Buffers(6 * mib)
	cluster.RequireTyped(t, p.Outcome(p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithStrict())), xfer.ErrSlowPath, "cannot be exported")
	remote.RequireUntouched()
	for _, op := range cluster.BothOps {
		path := p.Move(op, local, remote, cluster.Whole(local))
		assert.True(t, path.Fallback)
		assert.Contains(t, path.Mechanism, "GPU window")
		assert.Contains(t, path.Reason, "cannot be exported")
	}
	assert.Equal(t, 1, strings.Count(cluster.Logged.On(p.Us, none{}), "slower route"), "logged once for the peer")
}

// userStream is a stream of the application's, stopped until open is called, as behind a long kernel.
func userStream(t *testing.T) (s cuda.Stream, open func()) {
	s = must(cluster.Driver().NewStream(0))
	t.Cleanup(func() { require.NoError(t, cluster.Driver().DestroyStream(s)) })
	return s, occupy(t, s)
}

// occupy stops a stream until open is called or the test ends.
func occupy(t *testing.T, s cuda.Stream) (open func()) {
	flag := pinnedWord(t)
	word := (*atomic.Uint32)(hostmem.Pointer(flag))
	if word.Store(0); cluster.Fake != nil {
		word = new(atomic.Uint32) // the fake's cuMemFreeHost does not wait for streams
		require.NoError(t, cluster.Fake.Busy(s, func() bool { return word.Load() == 1 }))
	} else {
		require.NoError(t, cluster.Driver().Hold(s, flag, 1))
	}
	open = func() { word.Store(1) }
	t.Cleanup(open)
	return open
}

// queueCopy puts a copy on a stream, and returns whether it has run.
func queueCopy(t *testing.T, s cuda.Stream, flag uint64, to, from *cluster.Buffer) (ran func() bool) {
	word := (*atomic.Uint32)(hostmem.Pointer(flag))
	seq := word.Load() + 1
	require.NoError(t, cluster.Driver().Copy(s, cuda.Copy{Piece: cuda.Piece{Src: from.Descs[0].Addr, Dst: to.Descs[0].Addr, Len: to.Size()}}, flag, seq))
	return func() bool { return word.Load() == seq }
}

func pinnedWord(t *testing.T) uint64 {
	flag := must(cluster.Driver().HostAlloc(0, 4096))
	t.Cleanup(func() { require.NoError(t, cluster.Driver().HostFree(0, flag)) })
	return flag
}

var streamRoutes = []cluster.Route{gpuRoute, {Backend: "nvlink", Local: vram}, {Backend: "tcp", Local: vram}}

func TestRequestWaitsForStream(t *testing.T) {
	eachRoute(t, streamRoutes, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(3 * mib)
		other, elsewhere := p.Buffers(3 * mib)
		flag := pinnedWord(t)
		stream, open := userStream(t)
		queueCopy(t, stream, flag, local, other)
		event := must(cluster.Driver().Record(stream))

		req := p.Post(p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithStream(stream.Handle)))
		byEvent := p.Post(p.Create(xfer.Write, local, elsewhere, []cluster.Span{{0, 0, mib}}, xfer.WithEvent(uintptr(event))))
		doomed := p.Post(p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithStream(stream.Handle)))
		time.Sleep(200 * time.Millisecond)
		require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
		require.NoError(t, p.CancelXferReq(doomed))
		remote.RequireUntouched()

		open()
		require.NoError(t, errors.Join(req.Wait(cluster.Deadline(t)), byEvent.Wait(cluster.Deadline(t)), cluster.Driver().DestroyEvent(event)))
		remote.RequireCopyOf(other.Seed)
		cluster.Compare.On(p.Target, cluster.ContentArgs{List: elsewhere.Slice(0, mib), Content: cluster.Content{Seed: other.Seed}})
	})
}

func TestStreamWaitsForRequest(t *testing.T) {
	eachRoute(t, streamRoutes, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(3 * mib)
		result := cluster.NewBuffer(p.Us, cluster.AllocArgs{Kind: vram, Size: 3 * mib})
		flag := pinnedWord(t)
		stream, open := userStream(t)

		// The request is the agent's first, so it has yet to connect and map.
		req := p.Post(p.Create(xfer.Read, local, remote, cluster.Whole(local), xfer.WithStream(stream.Handle)))
		cluster.RequireTyped(t, briefly(func(ctx context.Context) error { return req.StreamWait(ctx, stream.Handle) }), xfer.ErrActive)
		open()
		require.NoError(t, p.StreamWaitXferReq(req, stream.Handle))
		cluster.Eventually(t, "the stream", queueCopy(t, stream, flag, result, local))
		require.NoError(t, req.Wait(cluster.Deadline(t)))
		result.RequireCopyOf(remote.Seed)
	})
}

// twoGPUs is a pair whose buffers are on the given devices.
func twoGPUs(t *testing.T, r cluster.Route, ours, theirs int, env ...string) (p *cluster.Pair, local, remote *cluster.Buffer) {
	if n := len(cluster.Driver().Devices()); max(ours, theirs) >= n {
		t.Skipf("it needs %d GPUs, and this machine has %d", max(ours, theirs)+1, n)
	}
	p = cluster.Join(t, r, cluster.NewNode(t, "initiator", cluster.Setup{}), cluster.NewNode(t, "target", cluster.Setup{Child: !r.InProcess, Env: env}))
	local = cluster.Registered(p.Us, cluster.AllocArgs{Kind: r.Local, Size: 20 * mib, Device: ours})
	remote = cluster.Registered(p.Target, cluster.AllocArgs{Kind: r.Remote, Size: 20 * mib, Device: theirs, Source: r.Source})
	p.Refresh()
	return p, local, remote
}

func gpuVariants() []cluster.Route {
	return []cluster.Route{
		gpuRoute, gpuInProcess,
		with(gpuRoute, func(r *cluster.Route) { r.Source = cluster.VMM }), with(gpuInProcess, func(r *cluster.Route) { r.Source = cluster.VMM }),
	}
}

// moveAll tries both operations on a large piece and on a list, and returns the last path.
func moveAll(p *cluster.Pair, local, remote *cluster.Buffer) (path xfer.Path) {
	for _, op := range cluster.BothOps {
		p.Move(op, local, remote, cluster.Whole(local))
		path = p.Move(op, local, remote, cluster.Scattered(1, local.Size(), 32*kib, 100, cluster.UpTo(32*kib)))
	}
	return path
}

func TestTwoGPUs(t *testing.T) {
	eachRoute(t, gpuVariants(), func(t *testing.T, r cluster.Route) {
		p, local, remote := twoGPUs(t, r, 0, 1)
		var peerCopies int64
		if cluster.Fake != nil {
			peerCopies = cluster.Fake.PeerCopies.Load()
		}
		path := moveAll(p, local, remote)
		if t.Log(path); cluster.Fake != nil {
			assert.Contains(t, path.Mechanism, "over NVLink")
			assert.Equal(t, r == gpuInProcess, cluster.Fake.PeerCopies.Load() > peerCopies, "cuMemcpyPeerAsync is for plain memory in one process")
		}
	})
}

func TestGPUsWithoutNVLink(t *testing.T) {
	needFake(t)
	eachRoute(t, gpuVariants(), func(t *testing.T, r cluster.Route) {
		p, local, remote := twoGPUs(t, r, 0, cudafake.PCIeGPU)
		path := moveAll(p, local, remote)
		assert.Contains(t, path.Mechanism, "over PCIe, through one switch")
		assert.False(t, path.Fallback)

		p, local, remote = twoGPUs(t, r, 0, cudafake.IsolatedGPU)
		path = moveAll(p, local, remote)
		assert.Contains(t, path.Mechanism, "staged copy")
		assert.Contains(t, path.Reason, "no peer access between the GPUs (PCIe, across CPU sockets): the chipset does not support it")
		assert.True(t, path.Fallback)
	})
}

// The Python tests check the caller's context, which only a real driver has.
func TestGPUsAreMatchedByUUID(t *testing.T) {
	needFake(t)
	for _, r := range []cluster.Route{gpuRoute, {Backend: "nvlink", Remote: vram}} {
		p, local, remote := twoGPUs(t, r, 0, 7, cudafake.Env+"=7,6,5,4,3,2,1,0")
		assert.Contains(t, moveAll(p, local, remote).Mechanism, "on one GPU")
	}
	// Its GPU 0 is our GPU 3, which ours cannot reach.
	p, local, remote := twoGPUs(t, gpuRoute, 0, 0, cudafake.Env+"=3")
	assert.True(t, moveAll(p, local, remote).Fallback)
}

func TestOneRequestOverSeveralGPUs(t *testing.T) {
	for _, r := range []cluster.Route{gpuRoute, gpuInProcess, {Backend: "nvlink", Remote: vram}, {Backend: "nvlink", Local: vram}} {
		p, localA, remoteA := twoGPUs(t, r, 0, 1)
		localB := cluster.Registered(p.Us, cluster.AllocArgs{Kind: r.Local, Size: localA.Size(), Device: 1})
		remoteB := cluster.Registered(p.Target, cluster.AllocArgs{Kind: r.Remote, Size: localA.Size()})
		p.Refresh()
		spans := cluster.Scattered(1, localA.Size(), 32*kib, 100, cluster.UpTo(32*kib))
		l, rl := memreg.List{Kind: r.Local}, memreg.List{Kind: r.Remote}
		for i := range spans {
			for _, side := range [][2]*cluster.Buffer{{localA, remoteA}, {localB, remoteB}} {
				a, b := cluster.Lists(side[0], side[1], spans[i:i+1])
				l.Descs, rl.Descs = append(l.Descs, a.Descs...), append(rl.Descs, b.Descs...)
			}
		}
		for _, op := range cluster.BothOps {
			p.Run(must(p.CreateXferReq(op, l, rl, "target")))
			cluster.RequireMoved(op, localA, remoteA, spans)
			cluster.RequireMoved(op, localB, remoteB, spans)
		}
	}
}

func TestRegisteringTheWrongMemory(t *testing.T) {
	n := cluster.NewNode(t, "solo", cluster.Setup{})
	gpu, cpu := cluster.NewBuffer(n, cluster.AllocArgs{Kind: vram, Size: 2 * mib}), cluster.NewBuffer(n, cluster.AllocArgs{Kind: dram, Size: mib})
	for words, list := range map[string]memreg.List{
		"not CUDA device memory":     {Kind: vram, Descs: cpu.Descs},
		"register it as VRAM":        {Kind: dram, Descs: gpu.Descs},
		"on GPU 0, not GPU 1":        {Kind: vram, Descs: []memreg.Desc{{Addr: gpu.Descs[0].Addr, Len: 8, Device: 1}}},
		"past the end of its CUDA":   gpu.Slice(0, 1<<40),
		"descriptor 1":               {Kind: vram, Descs: []memreg.Desc{gpu.Descs[0], gpu.Descs[0].Slice(mib, 1<<40)}},
		"not mapped in this process": {Kind: dram, Descs: []memreg.Desc{cpu.Descs[0], {Addr: 4096, Len: 8}}},
		"wraps":                      cpu.Slice(0, 1<<64-1),
	} {
		cluster.RequireTyped(t, cluster.Register.Err(n, list), xfer.ErrInvalid, words)
	}
	assert.Empty(t, must(n.Host.RemoteRegions("solo")), "a list is registered whole or not at all")
}

// An application frees a tensor without deregistering it, and registers a smaller one in its place.
func TestFreedMemoryDoesNotShadowItsSuccessor(t *testing.T) {
	p := cluster.NewPair(t, with(gpuRoute, func(r *cluster.Route) { r.Source = cluster.VMM }))
	local, old := p.Buffers(4 * mib)
	stale := p.Run(p.Create(xfer.Write, local, old, cluster.Whole(local)))
	cluster.Free.On(p.Target, old.List)
	again := cluster.NewBuffer(p.Target, cluster.AllocArgs{Kind: vram, Size: 4 * mib, Source: cluster.VMM})
	t.Log("the address came back:", again.Descs[0] == old.Descs[0])
	cluster.Register.On(p.Target, again.Slice(0, mib))
	p.Refresh()
	p.Move(xfer.Write, local, again, []cluster.Span{{0, 0, mib}})
	cluster.Deregister.On(p.Target, old.List)
	cluster.RequireTyped(t, p.Outcome(stale), xfer.ErrStale)
}

// imported counts this process's mappings of GPU memory, or else the memory that the GPU lacks.
func imported() int64 {
	if cluster.Fake != nil {
		return int64(cluster.Fake.Held().Imports) << 32
	}
	return -int64(must(cluster.Driver().Available(0)))
}

func TestDeadExportersMemoryReturns(t *testing.T) {
	for _, source := range []cluster.Source{cluster.Plain, cluster.VMM} {
		p := cluster.NewPair(t, with(gpuRoute, func(r *cluster.Route) { r.Source = source }))
		local, remote := p.Buffers(4 * mib)
		size := uint64(4 << 30)
		if source == cluster.VMM {
			size /= 8
		}
		before := imported()
		big := cluster.Allocate.On(p.Target, cluster.AllocArgs{Kind: vram, Size: size, Source: source})
		cluster.Register.On(p.Target, big)
		p.Refresh()
		p.Run(must(p.CreateXferReq(xfer.Write, local.List, big.Slice(size-4*mib, 4*mib), "target")))
		require.GreaterOrEqual(t, imported(), before+int64(size))

		req := p.Post(p.Create(xfer.Read, local, remote, cluster.Long(local)))
		cluster.AwaitChange(local)
		p.Target.Kill()
		cluster.Eventually(t, "the memory", func() bool { return imported() < before+int64(size)/2 })
		cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrPeerDown, "target", "exited")
		local.Refill() // our context has survived
	}
}

var killGPU = cluster.Command("kill the GPU", func(*cluster.Host, none) error {
	cluster.Fake.Kill(errors.New("CUDA_ERROR_ILLEGAL_ADDRESS (700)"))
	return nil
})

func TestDeadContextFailsRequests(t *testing.T) {
	needFake(t)
	owner, initiator := cluster.NewNode(t, "owner", cluster.Setup{}), cluster.NewNode(t, "initiator", cluster.Setup{Child: true})
	remote, local := cluster.Registered(owner, cluster.AllocArgs{Kind: vram, Size: 4 * mib}), cluster.Registered(initiator, cluster.AllocArgs{Kind: vram, Size: 4 * mib})
	cluster.LoadMD.On(initiator, cluster.GetMD.On(owner, none{}))
	l, r := cluster.Lists(local, remote, cluster.Long(local))
	req := cluster.Post.On(initiator, cluster.PostArgs{Op: xfer.Write, Local: l, Remote: r, Peer: "owner"})
	cluster.AwaitChange(remote)
	killGPU.On(initiator, none{})
	cluster.RequireTyped(t, cluster.Wait.Err(initiator, req), xfer.ErrFault, "ILLEGAL_ADDRESS")
	cluster.CloseAgent.On(initiator, none{})
	initiator.Kill()
}
