package tests

import (
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

var gpuRoute = route{backend: "nvlink", local: vram, remote: vram}

func with(r route, change func(*route)) route {
	change(&r)
	return r
}

var gpuInProcess = with(gpuRoute, func(r *route) { r.inProcess = true })

// With no settings, reads and writes take the same direct path.
func TestDefaultGPUPaths(t *testing.T) {
	for _, c := range []struct {
		route
		detail string
	}{
		{gpuRoute, "CUDA IPC, on one GPU"},
		{gpuInProcess, "within the process, on one GPU"},
		{with(gpuRoute, func(r *route) { r.source = vmm }), "CUDA VMM file descriptors, on one GPU"},
		{route{backend: "nvlink", remote: vram}, "CUDA IPC"},
		{route{backend: "nvlink", local: vram, source: fromAlloc}, "pinned host memory over PCIe"},
		{route{backend: "nvlink", local: vram, inProcess: true}, "pinned host memory over PCIe"},
	} {
		t.Run(c.String(), func(t *testing.T) {
			p := newPair(t, c.route, allBackends)
			const size = 40 * mib
			local, remote := p.buffers(size)
			for mechanism, spans := range map[string][]span{
				"copy engine":   {{mib + 1, mib + 3, size - 2*mib}},
				"gather kernel": scattered(1, size, 32*kib, 512, fixed(32*kib)),
			} {
				write, read := p.move(xfer.Write, local, remote, spans), p.move(xfer.Read, local, remote, spans)
				assert.Equal(t, write, read)
				assert.Contains(t, write.Mechanism, mechanism+", "+c.detail)
				assert.False(t, write.Fallback)
			}
		})
	}
}

func TestOrdinaryHostMemoryOfThePeer(t *testing.T) {
	p := newPair(t, route{backend: "nvlink", local: vram}, allBackends)
	local, remote := p.buffers(41 * mib)
	for _, op := range bothOps {
		for _, spans := range [][]span{{{1, 2, 40*mib + 3}}, scattered(1, 41*mib, 128, 300_000, func(rng *rand.Rand) uint64 { return 100 + rng.Uint64N(28) })} {
			path := p.move(op, local, remote, spans)
			assert.Contains(t, path.Mechanism, "GPU window")
			assert.False(t, path.Fallback)
		}
	}
}

func TestShortCopiesNeedNoHelpFromTheOwner(t *testing.T) {
	p := newPair(t, route{backend: "nvlink", local: vram}, allBackends)
	local, remote := p.buffers(mib)
	p.move(xfer.Write, local, remote, []span{{0, 0, 1}})
	p.target.stop()
	var requests []*agent.Request
	var all []span
	for i := range uint64(50) { // more than can be in flight
		spans := []span{{i * 16 * kib, i*20*kib + 1, 4 * kib}, {i*16*kib + 5*kib, i*20*kib + 9*kib, 3 + i}}
		requests, all = append(requests, p.post(p.create(xfer.Write, local, remote, spans))), append(all, spans...)
	}
	for _, req := range requests {
		require.NoError(t, req.Wait(deadline(t)))
		assert.Equal(t, "process_vm_writev, staged through pinned host memory", req.Path().Mechanism)
	}
	p.target.resume()
	requireMoved(xfer.Write, local, remote, all)
}

func TestKernelCopiesEveryAlignment(t *testing.T) {
	p := newPair(t, gpuInProcess)
	var spans []span
	var at uint64
	for _, n := range []uint64{1, 15, 16, 17, 31, 32, 33, 47, 48, 49, 127, 1023, 4095, 4097, 9000} {
		for i := range uint64(256) {
			spans = append(spans, span{at + i%16, at + i/16, n})
			at += (n + 47) &^ 15
		}
	}
	local, remote := p.buffers(at)
	for _, n := range []int{256 * 10, 256 * 12, len(spans)} { // short, middling and long pieces take different teams
		p.move(xfer.Write, local, remote, spans[:n])
	}
	p.move(xfer.Read, local, remote, []span{{at - 333, 0, 333}, {0, at - 777, 777}}) // to the very ends
}

func TestListsLongerThanOneLaunch(t *testing.T) {
	p := newPair(t, gpuRoute)
	local, remote := p.buffers(16 * mib)
	spans := scattered(1, 16*mib, 40, 400_000, upTo(38))
	var requests []*agent.Request
	for _, part := range [][]span{spans[:50_000], spans[50_000:300_000], spans[300_000:340_000], spans[340_000:]} {
		requests = append(requests, p.create(xfer.Write, local, remote, part))
	}
	for range 2 {
		for _, req := range requests {
			p.post(req)
		}
		for _, req := range requests {
			require.NoError(t, req.Wait(deadline(t)))
		}
		requireMoved(xfer.Write, local, remote, spans)
	}
}

func TestScatteredListIsOneLaunch(t *testing.T) {
	needFake(t)
	p := newPair(t, gpuRoute)
	local, remote := p.buffers(64 * mib)
	req := p.run(p.create(xfer.Write, local, remote, scattered(1, 64*mib, 2*kib, 32768, fixed(kib))))
	launches, copies := fake.Launches.Load(), fake.Copies.Load()
	p.run(req)
	assert.Equal(t, launches+1, fake.Launches.Load())
	assert.Equal(t, copies, fake.Copies.Load())
	assert.LessOrEqual(t, fake.MostBlocks.Load(), int64(fake.Devices()[0].SMs/2))
}

func TestUnexportableMemoryFallsBackAloud(t *testing.T) {
	p := newPair(t, with(gpuRoute, func(r *route) { r.source = privateVMM }), allBackends)
	local, remote := p.buffers(6 * mib)
	requireTyped(t, p.outcome(p.create(xfer.Write, local, remote, whole(local), xfer.WithStrict())), xfer.ErrSlowPath, "cannot be exported")
	remote.requireUntouched()
	for _, op := range bothOps {
		path := p.move(op, local, remote, whole(local))
		assert.True(t, path.Fallback)
		assert.Contains(t, path.Mechanism, "staged")
		assert.Contains(t, path.Reason, "cannot be exported")
	}
	assert.Equal(t, 1, strings.Count(logged.on(p.us, none{}), "slower route"), "logged once for the peer")
}

// userStream is a stream of the application's, stopped until open is called, as behind a long kernel.
func userStream(t *testing.T) (s cuda.Stream, open func()) {
	s = must(driver().NewStream(0))
	open = sync.OnceFunc(must(cuda.Latch(driver(), s)))
	t.Cleanup(func() {
		open()
		require.NoError(t, driver().DestroyStream(s))
	})
	return s, open
}

// queueCopy puts a copy on a stream, and returns whether it has run.
func queueCopy(t *testing.T, s cuda.Stream, flag uint64, to, from *buffer) (ran func() bool) {
	word := (*atomic.Uint32)(hostmem.Pointer(flag))
	seq := word.Load() + 1
	require.NoError(t, driver().Copy(s, cuda.Copy{Piece: cuda.Piece{Src: from.Descs[0].Addr, Dst: to.Descs[0].Addr, Len: to.size()}}, flag, seq))
	return func() bool { return word.Load() == seq }
}

func pinnedWord(t *testing.T) uint64 {
	flag := must(driver().HostAlloc(0, 4096))
	t.Cleanup(func() { require.NoError(t, driver().HostFree(0, flag)) })
	return flag
}

var streamRoutes = []route{gpuRoute, {backend: "nvlink", local: vram}, {backend: "tcp", local: vram}}

func TestRequestWaitsForStream(t *testing.T) {
	eachRoute(t, streamRoutes, func(t *testing.T, r route) {
		p := newPair(t, r)
		local, remote := p.buffers(3 * mib)
		other, elsewhere := p.buffers(3 * mib)
		flag := pinnedWord(t)
		stream, open := userStream(t)
		queueCopy(t, stream, flag, local, other)
		event := must(driver().Record(stream))

		req := p.post(p.create(xfer.Write, local, remote, whole(local), xfer.WithStream(stream.Handle)))
		byEvent := p.post(p.create(xfer.Write, local, elsewhere, []span{{0, 0, mib}}, xfer.WithEvent(uintptr(event))))
		doomed := p.post(p.create(xfer.Write, local, remote, whole(local), xfer.WithStream(stream.Handle)))
		time.Sleep(200 * time.Millisecond)
		require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
		require.NoError(t, p.CancelXferReq(doomed))
		remote.requireUntouched()

		open()
		require.NoError(t, errors.Join(req.Wait(deadline(t)), byEvent.Wait(deadline(t)), driver().DestroyEvent(event)))
		remote.requireCopyOf(other.seed)
		compare.on(p.target, contentArgs{elsewhere.Slice(0, mib), content{Seed: other.seed}})
	})
}

func TestStreamWaitsForRequest(t *testing.T) {
	eachRoute(t, streamRoutes, func(t *testing.T, r route) {
		p := newPair(t, r)
		local, remote := p.buffers(3 * mib)
		result := newBuffer(p.us, allocArgs{Kind: vram, Size: 3 * mib})
		flag := pinnedWord(t)
		stream, open := userStream(t)

		// The request is the agent's first, so it connects and maps while the stream is held.
		req := p.post(p.create(xfer.Read, local, remote, whole(local), xfer.WithStream(stream.Handle)))
		require.NoError(t, p.StreamWaitXferReq(req, stream.Handle))
		ran := queueCopy(t, stream, flag, result, local)
		open()
		eventually(t, "the stream", ran)
		require.Equal(t, xfer.Done, must(p.GetXferStatus(req)))
		result.requireCopyOf(remote.seed)
	})
}

// twoGPUs is a pair whose buffers are on the given devices.
func twoGPUs(t *testing.T, r route, ours, theirs int, env ...string) (p *pair, local, remote *buffer) {
	if n := len(driver().Devices()); max(ours, theirs) >= n {
		t.Skipf("it needs %d GPUs, and this machine has %d", max(ours, theirs)+1, n)
	}
	p = join(t, r, newNode(t, "initiator", setup{}), newNode(t, "target", setup{child: !r.inProcess, env: env}))
	local = registered(p.us, allocArgs{Kind: r.local, Size: 20 * mib, Device: ours})
	remote = registered(p.target, allocArgs{Kind: r.remote, Size: 20 * mib, Device: theirs, Source: r.source})
	p.refresh()
	return p, local, remote
}

func gpuVariants() []route {
	return []route{
		gpuRoute, gpuInProcess,
		with(gpuRoute, func(r *route) { r.source = vmm }), with(gpuInProcess, func(r *route) { r.source = vmm }),
	}
}

// moveAll tries both operations on a large piece and on a list, and returns the last path.
func (p *pair) moveAll(local, remote *buffer) (path xfer.Path) {
	for _, op := range bothOps {
		p.move(op, local, remote, whole(local))
		path = p.move(op, local, remote, scattered(1, local.size(), 32*kib, 100, upTo(32*kib)))
	}
	return path
}

func TestTwoGPUs(t *testing.T) {
	eachRoute(t, gpuVariants(), func(t *testing.T, r route) {
		p, local, remote := twoGPUs(t, r, 0, 1)
		var peerCopies int64
		if fake != nil {
			peerCopies = fake.PeerCopies.Load()
		}
		path := p.moveAll(local, remote)
		if t.Log(path); fake != nil {
			assert.Contains(t, path.Mechanism, "over NVLink")
			assert.Equal(t, r == gpuInProcess, fake.PeerCopies.Load() > peerCopies, "cuMemcpyPeerAsync is for plain memory in one process")
		}
	})
}

func TestGPUsWithoutNVLink(t *testing.T) {
	needFake(t)
	eachRoute(t, gpuVariants(), func(t *testing.T, r route) {
		p, local, remote := twoGPUs(t, r, 0, cudafake.PCIeGPU)
		path := p.moveAll(local, remote)
		assert.Contains(t, path.Mechanism, "over PCIe, through one switch")
		assert.False(t, path.Fallback)

		p, local, remote = twoGPUs(t, r, 0, cudafake.IsolatedGPU)
		path = p.moveAll(local, remote)
		assert.Contains(t, path.Mechanism, "staged copy")
		assert.Contains(t, path.Reason, "no peer access between the GPUs (PCIe, across CPU sockets): the chipset does not support it")
		assert.True(t, path.Fallback)
	})
}

// The Python tests check the caller's context, which only a real driver has.
func TestGPUsAreMatchedByUUID(t *testing.T) {
	needFake(t)
	for _, r := range []route{gpuRoute, {backend: "nvlink", remote: vram}} {
		p, local, remote := twoGPUs(t, r, 0, 7, cudafake.Env+"=7,6,5,4,3,2,1,0")
		assert.Contains(t, p.moveAll(local, remote).Mechanism, "on one GPU")
	}
	// Its GPU 0 is our GPU 3, which ours cannot reach.
	p, local, remote := twoGPUs(t, gpuRoute, 0, 0, cudafake.Env+"=3")
	assert.True(t, p.moveAll(local, remote).Fallback)
}

func TestOneRequestOverSeveralGPUs(t *testing.T) {
	for _, r := range []route{gpuRoute, gpuInProcess, {backend: "nvlink", remote: vram}, {backend: "nvlink", local: vram}} {
		p, localA, remoteA := twoGPUs(t, r, 0, 1)
		localB := registered(p.us, allocArgs{Kind: r.local, Size: localA.size(), Device: 1})
		remoteB := registered(p.target, allocArgs{Kind: r.remote, Size: localA.size()})
		p.refresh()
		spans := scattered(1, localA.size(), 32*kib, 100, upTo(32*kib))
		l, rl := memreg.List{Kind: r.local}, memreg.List{Kind: r.remote}
		for i := range spans {
			for _, side := range [][2]*buffer{{localA, remoteA}, {localB, remoteB}} {
				a, b := lists(side[0], side[1], spans[i:i+1])
				l.Descs, rl.Descs = append(l.Descs, a.Descs...), append(rl.Descs, b.Descs...)
			}
		}
		for _, op := range bothOps {
			p.run(must(p.CreateXferReq(op, l, rl, "target")))
			requireMoved(op, localA, remoteA, spans)
			requireMoved(op, localB, remoteB, spans)
		}
	}
}

func TestRegisteringTheWrongMemory(t *testing.T) {
	n := newNode(t, "solo", setup{})
	gpu, cpu := newBuffer(n, allocArgs{Kind: vram, Size: 2 * mib}), newBuffer(n, allocArgs{Kind: dram, Size: mib})
	for words, list := range map[string]memreg.List{
		"not CUDA device memory":     {Kind: vram, Descs: cpu.Descs},
		"register it as VRAM":        {Kind: dram, Descs: gpu.Descs},
		"on GPU 0, not GPU 1":        {Kind: vram, Descs: []memreg.Desc{{Addr: gpu.Descs[0].Addr, Len: 8, Device: 1}}},
		"past the end of its CUDA":   gpu.Slice(0, 1<<40),
		"descriptor 1":               {Kind: vram, Descs: []memreg.Desc{gpu.Descs[0], gpu.Descs[0].Slice(mib, 1<<40)}},
		"not mapped in this process": {Kind: dram, Descs: []memreg.Desc{cpu.Descs[0], {Addr: 4096, Len: 8}}},
		"wraps":                      cpu.Slice(0, 1<<64-1),
	} {
		requireTyped(t, register.err(n, list), xfer.ErrInvalid, words)
	}
	assert.Empty(t, must(n.host.RemoteRegions("solo")), "a list is registered whole or not at all")
}

// An application frees a tensor without deregistering it, and registers a smaller one in its place.
func TestFreedMemoryDoesNotShadowItsSuccessor(t *testing.T) {
	p := newPair(t, with(gpuRoute, func(r *route) { r.source = vmm }))
	local, old := p.buffers(4 * mib)
	stale := p.run(p.create(xfer.Write, local, old, whole(local)))
	free.on(p.target, old.List)
	again := newBuffer(p.target, allocArgs{Kind: vram, Size: 4 * mib, Source: vmm})
	t.Log("the address came back:", again.Descs[0] == old.Descs[0])
	register.on(p.target, again.Slice(0, mib))
	p.refresh()
	p.move(xfer.Write, local, again, []span{{0, 0, mib}})
	deregister.on(p.target, old.List)
	requireTyped(t, p.outcome(stale), xfer.ErrStale)
}

// imported counts this process's mappings of GPU memory, or else the memory that the GPU lacks.
func imported() int64 {
	if fake != nil {
		return int64(fake.Held().Imports) << 32
	}
	return -int64(must(driver().Available(0)))
}

func TestDeadExportersMemoryReturns(t *testing.T) {
	for _, source := range []source{plain, vmm} {
		p := newPair(t, with(gpuRoute, func(r *route) { r.source = source }))
		local, remote := p.buffers(4 * mib)
		size := uint64(4 << 30)
		if source == vmm {
			size /= 8
		}
		before := imported()
		big := allocate.on(p.target, allocArgs{Kind: vram, Size: size, Source: source})
		register.on(p.target, big)
		p.refresh()
		p.run(must(p.CreateXferReq(xfer.Write, local.List, big.Slice(size-4*mib, 4*mib), "target")))
		require.GreaterOrEqual(t, imported(), before+int64(size))

		req := p.post(p.create(xfer.Read, local, remote, long(local)))
		awaitChange(local)
		p.target.kill()
		eventually(t, "the memory", func() bool { return imported() < before+int64(size)/2 })
		requireTyped(t, req.Wait(deadline(t)), xfer.ErrPeerDown, "target", "exited")
		local.refill() // our context has survived
	}
}

var killGPU = command("kill the GPU", func(*host, none) error {
	fake.Kill(errors.New("CUDA_ERROR_ILLEGAL_ADDRESS (700)"))
	return nil
})

func TestDeadContextFailsRequests(t *testing.T) {
	needFake(t)
	owner, initiator := newNode(t, "owner", setup{}), newNode(t, "initiator", setup{child: true})
	remote, local := registered(owner, allocArgs{Kind: vram, Size: 4 * mib}), registered(initiator, allocArgs{Kind: vram, Size: 4 * mib})
	loadMD.on(initiator, getMD.on(owner, none{}))
	l, r := lists(local, remote, long(local))
	req := post.on(initiator, postArgs{Op: xfer.Write, Local: l, Remote: r, Peer: "owner"})
	awaitChange(remote)
	killGPU.on(initiator, none{})
	requireTyped(t, wait.err(initiator, req), xfer.ErrFault, "ILLEGAL_ADDRESS")
	closeAgent.on(initiator, none{})
	initiator.kill()
}
