package tests

import (
	"context"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// These tests are of what ferry owes to the CUDA application that it lives in.

func TestCapturingStreamIsRefused(t *testing.T) {
	needFake(t)
	p := cluster.NewPair(t, gpuRoute)
	local, remote := p.Buffers(mib)
	stream := must(cluster.Driver().NewStream(0))
	defer func() { require.NoError(t, cluster.Driver().DestroyStream(stream)) }()
	req := p.Run(p.Create(xfer.Write, local, remote, cluster.Whole(local)))
	cluster.Fake.Capture(stream, true)
	cluster.RequireTyped(t, p.StreamWaitXferReq(req, stream.Handle), xfer.ErrInvalid, "captur")
	cluster.RequireTyped(t, p.PostXferReq(req, xfer.WithStream(stream.Handle)), xfer.ErrInvalid, "captur")
	cluster.Fake.Capture(stream, false)
	require.NoError(t, p.PostXferReq(req, xfer.WithStream(stream.Handle)))
	require.NoError(t, req.Wait(cluster.Deadline(t)))
}

func TestStreamFollowsCopiesThatTheGPUHas(t *testing.T) {
	needFake(t)
	p := cluster.NewPair(t, gpuRoute)
	local, remote := p.Buffers(mib)
	result, flag := cluster.NewBuffer(p.Us, cluster.AllocArgs{Kind: vram, Size: mib}), pinnedWord(t)
	req := p.Run(p.Create(xfer.Read, local, remote, cluster.Whole(local)))
	remote.Refill()
	stream, open := userStream(t)
	open()
	cluster.Fake.Paused.Store(true)
	defer cluster.Fake.Paused.Store(false)
	p.Post(req)
	cluster.Eventually(t, "an order by event", func() bool {
		return briefly(func(ctx context.Context) error { return req.StreamWait(ctx, stream.Handle) }) == nil
	})
	require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
	ran := queueCopy(t, stream, flag, result, local)
	cluster.Fake.Paused.Store(false)
	cluster.Eventually(t, "the stream", ran)
	result.RequireCopyOf(remote.Seed)
}

// A worker on GPU 1 fills host memory from its default stream.
func TestDefaultStreamIsThatOfTheWorkersGPU(t *testing.T) {
	for _, r := range []cluster.Route{{Backend: "shm"}, gpuRoute} {
		p, local, remote := twoGPUs(t, r, 1, 0)
		open := occupy(t, cuda.Stream{Device: 1})
		req := p.Post(p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithStream(0)))
		time.Sleep(200 * time.Millisecond)
		require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
		open()
		require.NoError(t, req.Wait(cluster.Deadline(t)))
		remote.RequireCopyOf(local.Seed)
	}
}

var contexts = cluster.Define("list contexts", func(*cluster.Host, none) ([]int, error) { return cuda.InUse(cluster.Driver()), nil })

func TestNoContextOnOtherWorkersGPUs(t *testing.T) {
	needFake(t)
	owner, worker := cluster.NewNode(t, "owner", cluster.Setup{}), cluster.NewNode(t, "worker", cluster.Setup{Child: true})
	var remotes []*cluster.Buffer
	for _, args := range []cluster.AllocArgs{{Kind: vram, Device: 5}, {Kind: vram, Device: 6, Source: cluster.VMM}, {}, {Source: cluster.FromAlloc}} {
		args.Size = 4 * mib
		remotes = append(remotes, cluster.Registered(owner, args))
	}
	cluster.LoadMD.On(worker, cluster.GetMD.On(owner, none{}))
	for _, args := range []cluster.AllocArgs{{Kind: vram, Size: 4 * mib, Device: 4}, {Size: 4 * mib}} {
		local := cluster.Registered(worker, args)
		for _, remote := range remotes {
			cluster.Wait.On(worker, cluster.Post.On(worker, cluster.PostArgs{Op: xfer.Write, Local: local.List, Remote: remote.List, Peer: "owner"}))
			remote.RequireCopyOf(local.Seed)
		}
	}
	assert.Equal(t, []int{4}, contexts.On(worker, none{}))
}

// sleeper is memory that a model unmaps when it sleeps, and maps anew when it wakes.
var (
	sleeper *cuda.Chunks
	wake    = cluster.Define("wake", func(*cluster.Host, none) (memreg.List, error) {
		if sleeper == nil {
			sleeper = must(cuda.ReserveChunks(cluster.Driver(), 0, 6*mib))
		}
		cluster.MapChunks(sleeper, 0, true)
		return memreg.List{Kind: vram, Descs: []memreg.Desc{{Addr: sleeper.Addr, Len: sleeper.Size}}}, nil
	})
	sleep = cluster.Command("sleep", func(*cluster.Host, none) error {
		sleeper.Unmap()
		return nil
	})
)

func TestMemoryRemappedUnderARegistration(t *testing.T) {
	eachRoute(t, []cluster.Route{gpuRoute, {Backend: "tcp", Local: vram, Remote: vram}}, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		remote := &cluster.Buffer{List: wake.On(p.Target, none{}), Node: p.Target}
		remote.Refill()
		cluster.Register.On(p.Target, remote.List)
		local := cluster.Registered(p.Us, cluster.AllocArgs{Kind: vram, Size: remote.Size()})
		p.Refresh()
		req := p.Run(p.Create(xfer.Read, local, remote, cluster.Whole(local)))
		readsAnew := func() {
			wake.On(p.Target, none{})
			remote.Refill()
			cluster.Eventually(t, "the new memory", func() bool {
				return p.Outcome(req) == nil && cluster.Compare.Err(p.Us, cluster.ContentArgs{List: local.List, Content: cluster.Content{Seed: remote.Seed}}) == nil
			})
		}
		sleep.On(p.Target, none{})
		readsAnew()

		sleep.On(p.Target, none{})
		cluster.Eventually(t, "a refusal", func() bool { return p.Outcome(req) != nil })
		if cluster.Fake != nil {
			cluster.Eventually(t, "the old memory to go", func() bool { return cluster.Fake.Held().Imports == 0 })
		}
		cluster.RequireTyped(t, p.Outcome(req), xfer.ErrStale)
		readsAnew()
		cluster.Deregister.On(p.Target, remote.List)
	})
}

func TestPeerAccessThatMovesNothing(t *testing.T) {
	needFake(t)
	cluster.Fake.BreakPeerAccess.Store(true)
	defer cluster.Fake.BreakPeerAccess.Store(false)
	eachRoute(t, gpuVariants(), func(t *testing.T, r cluster.Route) {
		p, local, remote := twoGPUs(t, r, 0, 1)
		path := moveAll(p, local, remote)
		assert.True(t, path.Fallback)
		assert.Contains(t, path.Reason, "a test copy gave the wrong bytes")
	})
}

var pinnedBytes = cluster.Define("count pinned bytes", func(*cluster.Host, none) (uint64, error) {
	if cluster.Fake == nil {
		return 0, nil // the paths and the bytes are all that a real driver shows
	}
	return cluster.Fake.PinnedBytes.Load(), nil
})

func TestLargeHostPoolIsLockedAsItIsUsed(t *testing.T) {
	routes := []cluster.Route{{Backend: "nvlink", Local: vram}, {Backend: "nvlink", Local: vram, Source: cluster.FromAlloc}, {Backend: "nvlink", Remote: vram}}
	eachRoute(t, routes, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r, allBackends)
		const size = 160 * mib
		local, remote := p.Buffers(size)
		pinned := func() uint64 { return pinnedBytes.On(p.Us, none{}) + pinnedBytes.On(p.Target, none{}) }
		before := pinned()
		var sparse []cluster.Span
		for at := uint64(0); at < size; at += gpu.Granule {
			sparse = append(sparse, cluster.Span{at + 5, at + 9, 220 * kib})
		}
		for _, spans := range [][]cluster.Span{{{7*mib + 1, 63*mib + 3, 3 * mib}}, sparse} {
			assert.False(t, p.Move(xfer.Write, local, remote, spans).Fallback)
			assert.Less(t, pinned()-before, uint64(size/2))
		}
		cluster.Eventually(t, "use to earn the locks", func() bool {
			return !strings.Contains(p.Move(xfer.Read, local, remote, sparse).Mechanism, "staged")
		})
		for _, op := range cluster.BothOps { // across the seams of all those locks
			assert.NotContains(t, p.Move(op, local, remote, []cluster.Span{{1, 2, size - 3}}).Mechanism, "staged")
		}
	})
}

// Two containers each have the PID 1, between which CUDA IPC fails.
func TestTwinPIDsStayOnTheGPU(t *testing.T) {
	var buffers []*cluster.Buffer
	for _, name := range []string{"initiator", "target"} {
		n := cluster.NewNode(t, name, cluster.Setup{Clone: syscall.CLONE_NEWPID, Wrap: []string{"unshare", "--mount-proc"}}) // CUDA reads /proc
		require.Equal(t, 1, getPID.On(n, none{}))
		buffers = append(buffers, cluster.Registered(n, cluster.AllocArgs{Kind: vram, Size: 20 * mib}))
	}
	for _, op := range cluster.BothOps {
		path := moveFrom(op, buffers[0], buffers[1], cluster.Whole(buffers[0]))
		assert.Contains(t, path.Mechanism, "GPU window")
		assert.Contains(t, path.Reason, "the same PID")
		assert.False(t, path.Fallback)
	}
}

var setStarting = cluster.Command("slow the GPU's start", func(_ *cluster.Host, on bool) error {
	cluster.Fake.Starting.Store(on)
	return nil
})

func TestShortTransferDoesNotWaitForTheOwnerToStartCUDA(t *testing.T) {
	needFake(t)
	p := cluster.NewPair(t, cluster.Route{Backend: "nvlink", Local: vram}, allBackends)
	local, remote := p.Buffers(2 * mib)
	setStarting.On(p.Target, true)
	for range 3 {
		path := p.Move(xfer.Write, local, remote, cluster.Whole(local))
		assert.Contains(t, path.Mechanism, "staged")
		assert.False(t, path.Fallback)
	}
	setStarting.On(p.Target, false)
	cluster.Eventually(t, "the window", func() bool {
		return strings.Contains(p.Move(xfer.Read, local, remote, cluster.Whole(local)).Mechanism, "GPU window")
	})
}
