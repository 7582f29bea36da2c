package tests

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// With an hour's timeout, only noticing the death can end these waits.
func TestTargetIsKilled(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		for _, op := range cluster.BothOps {
			p := cluster.NewPair(t, r, withTimeout(time.Hour))
			local, remote := p.Buffers(4 * mib)
			mapped := sharedMappings(p)
			req := p.Post(p.Create(op, local, remote, cluster.Long(local)))
			cluster.AwaitChange(destination(op, local, remote))
			p.Target.Kill()

			cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrPeerDown, `"target"`)
			local.Refill()
			note, err := p.WaitNotif(cluster.Deadline(t))
			cluster.RequireTyped(t, err, xfer.ErrPeerDown)
			assert.Equal(t, "target", note.From)
			assert.Equal(t, "target", p.AwaitEvent(xfer.PeerDown).Peer)
			cluster.RequireTyped(t, p.Outcome(req), xfer.ErrPeerDown)
			local.RequireUntouched()
			cluster.Eventually(t, "its mappings to go", func() bool { return sharedMappings(p) <= mapped })
			p.Us.Close()
		}
	})
}

func destination(op xfer.Op, local, remote *cluster.Buffer) *cluster.Buffer {
	return []*cluster.Buffer{xfer.Read: local, xfer.Write: remote}[op]
}

// sharedMappings leaves out the fake GPU's own memory.
func sharedMappings(p *cluster.Pair) int {
	n := measure.On(p.Us, none{}).SharedMappings
	if cluster.Fake != nil {
		n -= cluster.Fake.Held().Allocations
	}
	return n
}

func TestTargetIsStopped(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r, withTimeout(brief))
		local, remote := p.Buffers(4 * mib)
		op := interruptible(r, xfer.Read)
		req := p.Post(p.Create(op, local, remote, cluster.Long(local), xfer.WithNotif([]byte("never"))))
		cluster.AwaitChange(destination(op, local, remote))
		p.Target.Stop()
		cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrTimeout, `"target"`)
		local.Refill()
		require.NoError(t, p.GenNotif("target", []byte("kept")))

		p.Target.Resume()
		awaitRecovery(p, remote)
		local.RequireUntouched()
		remote.Refill()
		p.Move(xfer.Write, local, remote, cluster.Whole(local))
		cluster.Eventually(t, "the notification, or word of its loss", func() bool {
			notes := cluster.GetNotifs.On(p.Target, none{})
			require.LessOrEqual(t, len(notes), 1)
			return len(notes) == 1 && assert.Equal(t, "kept", string(notes[0].Msg)) || notifsLost.On(p.Us, none{}) == 1
		})
	})
}

// awaitRecovery returns once a new request works.
func awaitRecovery(p *cluster.Pair, remote *cluster.Buffer) {
	scratch := cluster.Registered(p.Us, cluster.AllocArgs{Kind: p.Route.Local, Size: 8})
	cluster.Eventually(p.T, "a new connection", func() bool { return p.Outcome(p.Create(xfer.Read, scratch, remote, cluster.Whole(scratch))) == nil })
}

// writeInto has a child begin a long write into memory of this process.
func writeInto(t *testing.T, r cluster.Route) (owner *cluster.Pair, memory *cluster.Buffer, request int) {
	config := r.Config()
	config.Timeout = brief
	us, writer := cluster.NewNode(t, "owner", cluster.Setup{Config: config}), cluster.NewNode(t, "writer", cluster.Setup{Config: config, Child: true})
	memory = cluster.Registered(us, cluster.AllocArgs{Kind: r.Remote, Size: 4 * mib, Source: r.Source})
	source := cluster.Registered(writer, cluster.AllocArgs{Kind: r.Local, Size: 4 * mib})
	cluster.LoadMD.On(writer, cluster.GetMD.On(us, none{}))
	l, rl := cluster.Lists(source, memory, cluster.Long(source))
	request = cluster.Post.On(writer, cluster.PostArgs{Op: xfer.Write, Local: l, Remote: rl, Peer: "owner"})
	cluster.AwaitChange(memory)
	return &cluster.Pair{Agent: us.Host.Agent, T: t, Route: r, Us: us, Target: writer}, memory, request
}

// ownerCopies reports whether the owner checks and makes each copy of a large
// write. On the other routes the writer has the memory mapped, or holds a key to it.
func ownerCopies(r cluster.Route) bool {
	return r.Backend == "tcp" || r == cluster.Route{Backend: "nvlink", Local: vram}
}

func TestWriterIsStopped(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		p, memory, request := writeInto(t, r)
		p.Target.Stop()
		cluster.RequireTyped(t, p.AwaitEvent(xfer.PeerDown).Err, xfer.ErrTimeout)

		err := cluster.Within(brief/4, func(ctx context.Context) error { return p.DeregisterMem(ctx, memory.List) })
		if ownerCopies(r) || r.Backend == "ucx" { // closing our UCX worker has ended its access
			require.NoError(t, err)
		} else {
			cluster.RequireTyped(t, err, xfer.ErrHeld, `by peer "writer"`)
			p.Target.Resume()
			cluster.Deregister.On(p.Us, memory.List)
		}
		memory.Refill()
		p.Target.Resume()
		require.Error(t, cluster.Wait.Err(p.Target, request))
		settle()
		memory.RequireUntouched()
	})
}

func TestWriterIsKilled(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		p, memory, _ := writeInto(t, r)
		p.Target.Kill()
		require.NoError(t, p.FencePeer(cluster.Deadline(t), "writer"))
		memory.Refill()
		settle()
		memory.RequireUntouched()
		cluster.Deregister.On(p.Us, memory.List)
	})
}

func TestPeerRestartsUnderOneName(t *testing.T) {
	eachRoute(t, []cluster.Route{hostRoute, gpuRoute, {Backend: "ucx"}, {Backend: "tcp"}}, func(t *testing.T, r cluster.Route) {
		us, config := cluster.NewNode(t, "initiator", cluster.Setup{Config: r.Config()}), r.Config()
		config.Listen = freeAddr(t)
		local := cluster.Registered(us, cluster.AllocArgs{Kind: r.Local, Size: 8 * kib})

		var blob atomic.Pointer[[]byte]
		ctx, stop := context.WithCancel(t.Context())
		var loader sync.WaitGroup
		defer loader.Wait()
		defer stop()
		loader.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(100 * time.Microsecond) {
				if b := blob.Load(); b != nil {
					if err := cluster.LoadMD.Err(us, *b); err != nil {
						assert.ErrorIs(t, err, xfer.ErrStale)
					}
				}
			}
		})

		var old *agent.Request
		restarts := 100
		if testing.Short() || r.Remote == vram && cluster.Fake == nil { // a real context takes long to make
			restarts = 6
		}
		for i := range restarts {
			target := cluster.NewNode(t, "target", cluster.Setup{Config: config, Child: true})
			remote := cluster.Registered(target, cluster.AllocArgs{Kind: r.Remote, Size: 8 * kib})
			md := cluster.GetMD.On(target, none{})
			blob.Store(&md)
			p := cluster.Join(t, r, us, target)
			if old != nil {
				cluster.RequireTyped(t, p.Outcome(old), xfer.ErrStale)
				remote.RequireUntouched()
			}
			p.Move(xfer.Write, local, remote, cluster.Whole(local))
			if old = p.Create(xfer.Write, local, remote, cluster.Whole(local)); i%3 == 0 {
				target.Close()
			} else {
				target.Kill()
			}
		}
	})
}

func TestEverythingAtOnce(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		_, remote := p.Buffers(256 * kib)
		var succeeded atomic.Int64
		var workers sync.WaitGroup
		for i := range uint64(64) {
			local := cluster.NewBuffer(p.Us, cluster.AllocArgs{Kind: r.Local, Size: 256 * kib})
			l, rl := cluster.Lists(local, remote, cluster.Scattered(i, 256*kib, 4*kib, 1+int(i), cluster.UpTo(4*kib)))
			workers.Go(func() {
				for err := error(nil); !errors.Is(err, xfer.ErrClosed); {
					if err = p.RegisterMem(local.List); err != nil {
						continue
					}
					req, err := p.CreateXferReq(cluster.BothOps[i%2], l, rl, "target", xfer.WithNotif([]byte("x")))
					if err == nil && p.PostXferReq(req) == nil {
						if i%5 == 0 {
							_ = p.CancelXferReq(req) // the outcome is read below
						}
						<-req.Done()
						state, outcome := p.GetXferStatus(req)
						if assert.Equal(t, outcome == nil, state == xfer.Done); outcome == nil {
							succeeded.Add(1)
						}
						_ = p.GenNotif("target", nil) // it may be dead
						assert.Equal(t, outcome, req.Wait(t.Context()), "it ended once")
					}
					if err := p.DeregisterMem(t.Context(), local.List); err != nil {
						assert.ErrorIs(t, err, xfer.ErrClosed)
					}
				}
			})
		}
		cluster.Eventually(t, "some transfers", func() bool { return succeeded.Load() > 200 })
		p.Target.Kill()
		time.Sleep(20 * time.Millisecond)
		for range 4 {
			workers.Go(func() { assert.NoError(t, p.Close()) })
		}
		workers.Wait()
	})
}

// requireIdle allows each node 1% of a core.
func requireIdle(t *testing.T, what string, nodes ...*cluster.Node) {
	t.Helper()
	const window = 500 * time.Millisecond
	var used []time.Duration
	for range 6 { // a collection, or the tail of earlier work, may fall in one window
		used = used[:0]
		for _, n := range nodes {
			used = append(used, cpuTime.On(n, none{}))
		}
		time.Sleep(window)
		busy := false
		for i, n := range nodes {
			used[i] = cpuTime.On(n, none{}) - used[i]
			busy = busy || used[i] > window/100
		}
		if !busy {
			return
		}
	}
	t.Fatalf("%s, the agents used %v in %v", what, used, window)
}

func TestIdleAgentsUseNoCPU(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		us, target := cluster.NewNode(t, "initiator", cluster.Setup{Config: r.Config(), Child: true}), cluster.NewNode(t, "target", cluster.Setup{Config: r.Config(), Child: true})
		local, remote := cluster.Registered(us, cluster.AllocArgs{Kind: r.Local, Size: 4 * mib}), cluster.Registered(target, cluster.AllocArgs{Kind: r.Remote, Size: 4 * mib, Source: r.Source})
		moveFrom(xfer.Write, local, remote, cluster.Whole(local))
		requireIdle(t, "idle", us, target)

		target.Stop()
		req := cluster.Post.On(us, cluster.PostArgs{Op: xfer.Write, Local: local.List, Remote: remote.List, Peer: "target"})
		waited := make(chan error)
		go func() { waited <- cluster.Wait.Err(us, req) }()
		requireIdle(t, "waiting on a stopped peer", us)
		target.Kill()
		t.Log(<-waited) // a direct copy needs no help from the peer
		requireIdle(t, "after a reset", us)
	})
}

func TestCloseReturnsEverything(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		nodes := [2]*cluster.Node{cluster.Spawn(t, "initiator", cluster.Setup{Child: true}), cluster.Spawn(t, "target", cluster.Setup{Child: true})}
		var before [2]usage
		for round := range 3 { // the first loads the libraries
			var buffers [2]*cluster.Buffer
			for i, n := range nodes {
				n.Start(r.Config())
				buffers[i] = cluster.Registered(n, []cluster.AllocArgs{{Kind: r.Local, Size: 20 * mib}, {Kind: r.Remote, Size: 20 * mib, Source: r.Source}}[i])
			}
			moveFrom(xfer.Write, buffers[0], buffers[1], cluster.Whole(buffers[0]))
			moveFrom(xfer.Read, buffers[0], buffers[1], cluster.Scattered(1, mib, 512, 1000, cluster.Fixed(200)))
			for i, n := range nodes {
				cluster.CloseAgent.On(n, none{})
				cluster.Free.On(n, buffers[i].List)
				if round == 0 {
					settle()
					before[i] = measure.On(n, none{})
				} else {
					requireNoGrowth(n, before[i])
				}
			}
		}
	})
}

// requireNoGrowth leaves room for what the Go runtime and malloc keep: threads, and their stacks and arenas.
func requireNoGrowth(n *cluster.Node, before usage) {
	n.T.Helper()
	var now usage
	for range 200 {
		now = measure.On(n, none{})
		if now.Files <= before.Files && now.Goroutines <= before.Goroutines && now.SharedMappings <= before.SharedMappings &&
			now.Heap < before.Heap+4*mib && now.Threads <= before.Threads+24 && now.Mappings <= before.Mappings+16+8*max(0, now.Threads-before.Threads) {
			n.T.Logf("%s went from %+v to %+v", n.Name, before, now)
			return
		}
		time.Sleep(25 * time.Millisecond)
	}
	n.T.Fatalf("%s grew from %+v to %+v", n.Name, before, now)
}
