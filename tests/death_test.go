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
	"github.com/ferryxfer/ferry/xfer"
)

// With an hour's timeout, only noticing the death can end these waits.
func TestTargetIsKilled(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		for _, op := range bothOps {
			p := newPair(t, r, withTimeout(time.Hour))
			local, remote := p.buffers(4 * mib)
			mapped := p.sharedMappings()
			req := p.post(p.create(op, local, remote, long(local)))
			awaitChange(destination(op, local, remote))
			p.target.kill()

			requireTyped(t, req.Wait(deadline(t)), xfer.ErrPeerDown, `"target"`)
			local.refill()
			note, err := p.WaitNotif(deadline(t))
			requireTyped(t, err, xfer.ErrPeerDown)
			assert.Equal(t, "target", note.From)
			assert.Equal(t, "target", p.awaitEvent(xfer.PeerDown).Peer)
			requireTyped(t, p.outcome(req), xfer.ErrPeerDown)
			local.requireUntouched()
			eventually(t, "its mappings to go", func() bool { return p.sharedMappings() <= mapped })
			p.us.close()
		}
	})
}

func destination(op xfer.Op, local, remote *buffer) *buffer {
	return []*buffer{xfer.Read: local, xfer.Write: remote}[op]
}

// sharedMappings leaves out the fake GPU's own memory.
func (p *pair) sharedMappings() int {
	n := measure.on(p.us, none{}).SharedMappings
	if fake != nil {
		n -= fake.Held().Allocations
	}
	return n
}

func TestTargetIsStopped(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		p := newPair(t, r, withTimeout(brief))
		local, remote := p.buffers(4 * mib)
		op := r.interruptible(xfer.Read)
		req := p.post(p.create(op, local, remote, long(local), xfer.WithNotif([]byte("never"))))
		awaitChange(destination(op, local, remote))
		p.target.stop()
		requireTyped(t, req.Wait(deadline(t)), xfer.ErrTimeout, `"target"`)
		local.refill()
		require.NoError(t, p.GenNotif("target", []byte("kept")))

		p.target.resume()
		p.awaitRecovery(remote)
		local.requireUntouched()
		remote.refill()
		p.move(xfer.Write, local, remote, whole(local))
		eventually(t, "the notification, or word of its loss", func() bool {
			notes := getNotifs.on(p.target, none{})
			require.LessOrEqual(t, len(notes), 1)
			return len(notes) == 1 && assert.Equal(t, "kept", string(notes[0].Msg)) || logged.on(p.us, none{}) != ""
		})
	})
}

// awaitRecovery returns once a new request works.
func (p *pair) awaitRecovery(remote *buffer) {
	scratch := registered(p.us, allocArgs{Kind: p.route.local, Size: 8})
	eventually(p.t, "a new connection", func() bool { return p.outcome(p.create(xfer.Read, scratch, remote, whole(scratch))) == nil })
}

// writeInto has a child begin a long write into memory of this process.
func writeInto(t *testing.T, r route) (owner *pair, memory *buffer, request int) {
	config := r.config()
	config.Timeout = brief
	us, writer := newNode(t, "owner", setup{Config: config}), newNode(t, "writer", setup{Config: config, child: true})
	memory = registered(us, allocArgs{Kind: r.remote, Size: 4 * mib, Source: r.source})
	source := registered(writer, allocArgs{Kind: r.local, Size: 4 * mib})
	loadMD.on(writer, getMD.on(us, none{}))
	l, rl := lists(source, memory, long(source))
	request = post.on(writer, postArgs{Op: xfer.Write, Local: l, Remote: rl, Peer: "owner"})
	awaitChange(memory)
	return &pair{Agent: us.host.Agent, t: t, route: r, us: us, target: writer}, memory, request
}

func TestWriterIsStopped(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		p, memory, request := writeInto(t, r)
		p.target.stop()
		requireTyped(t, p.awaitEvent(xfer.PeerDown).Err, xfer.ErrTimeout)

		err := within(brief/4, func(ctx context.Context) error { return p.DeregisterMem(ctx, memory.List) })
		if t.Log(err); err != nil {
			requireTyped(t, err, xfer.ErrHeld, `by peer "writer"`)
			require.NotEqual(t, "tcp", r.backend, "the owner checks each of these copies")
			p.target.resume()
			deregister.on(p.us, memory.List)
		}
		memory.refill()
		p.target.resume()
		require.Error(t, wait.err(p.target, request))
		settle()
		memory.requireUntouched()
	})
}

func TestWriterIsKilled(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		p, memory, _ := writeInto(t, r)
		p.target.kill()
		require.NoError(t, p.FencePeer(deadline(t), "writer"))
		memory.refill()
		settle()
		memory.requireUntouched()
		deregister.on(p.us, memory.List)
	})
}

func TestPeerRestartsUnderOneName(t *testing.T) {
	eachRoute(t, []route{hostRoute, gpuRoute, {backend: "ucx"}, {backend: "tcp"}}, func(t *testing.T, r route) {
		us, config := newNode(t, "initiator", setup{Config: r.config()}), r.config()
		config.Listen = freeAddr(t)
		local := registered(us, allocArgs{Kind: r.local, Size: 8 * kib})

		var blob atomic.Pointer[[]byte]
		ctx, stop := context.WithCancel(t.Context())
		var loader sync.WaitGroup
		defer loader.Wait()
		defer stop()
		loader.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(100 * time.Microsecond) {
				if b := blob.Load(); b != nil {
					if err := loadMD.err(us, *b); err != nil {
						assert.ErrorIs(t, err, xfer.ErrStale)
					}
				}
			}
		})

		var old *agent.Request
		restarts := 100
		if testing.Short() || r.remote == vram && fake == nil { // a real context takes long to make
			restarts = 6
		}
		for i := range restarts {
			target := newNode(t, "target", setup{Config: config, child: true})
			remote := registered(target, allocArgs{Kind: r.remote, Size: 8 * kib})
			md := getMD.on(target, none{})
			blob.Store(&md)
			p := join(t, r, us, target)
			if old != nil {
				requireTyped(t, p.outcome(old), xfer.ErrStale)
				remote.requireUntouched()
			}
			p.move(xfer.Write, local, remote, whole(local))
			if old = p.create(xfer.Write, local, remote, whole(local)); i%3 == 0 {
				target.close()
			} else {
				target.kill()
			}
		}
	})
}

func TestEverythingAtOnce(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		p := newPair(t, r)
		_, remote := p.buffers(256 * kib)
		var succeeded atomic.Int64
		var workers sync.WaitGroup
		for i := range uint64(64) {
			local := newBuffer(p.us, allocArgs{Kind: r.local, Size: 256 * kib})
			l, rl := lists(local, remote, scattered(i, 256*kib, 4*kib, 1+int(i), upTo(4*kib)))
			workers.Go(func() {
				for err := error(nil); !errors.Is(err, xfer.ErrClosed); {
					if err = p.RegisterMem(local.List); err != nil {
						continue
					}
					req, err := p.CreateXferReq(bothOps[i%2], l, rl, "target", xfer.WithNotif([]byte("x")))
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
		eventually(t, "some transfers", func() bool { return succeeded.Load() > 200 })
		p.target.kill()
		time.Sleep(20 * time.Millisecond)
		for range 4 {
			workers.Go(func() { assert.NoError(t, p.Close()) })
		}
		workers.Wait()
	})
}

// requireIdle allows each node 1% of a core.
func requireIdle(t *testing.T, what string, nodes ...*node) {
	t.Helper()
	const window = 500 * time.Millisecond
	var used []time.Duration
	for range 6 { // a collection, or the tail of earlier work, may fall in one window
		used = used[:0]
		for _, n := range nodes {
			used = append(used, cpuTime.on(n, none{}))
		}
		time.Sleep(window)
		busy := false
		for i, n := range nodes {
			used[i] = cpuTime.on(n, none{}) - used[i]
			busy = busy || used[i] > window/100
		}
		if !busy {
			return
		}
	}
	t.Fatalf("%s, the agents used %v in %v", what, used, window)
}

func TestIdleAgentsUseNoCPU(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		us, target := newNode(t, "initiator", setup{Config: r.config(), child: true}), newNode(t, "target", setup{Config: r.config(), child: true})
		local, remote := registered(us, allocArgs{Kind: r.local, Size: 4 * mib}), registered(target, allocArgs{Kind: r.remote, Size: 4 * mib, Source: r.source})
		moveFrom(xfer.Write, local, remote, whole(local))
		requireIdle(t, "idle", us, target)

		target.stop()
		req := post.on(us, postArgs{Op: xfer.Write, Local: local.List, Remote: remote.List, Peer: "target"})
		waited := make(chan error)
		go func() { waited <- wait.err(us, req) }()
		requireIdle(t, "waiting on a stopped peer", us)
		target.kill()
		t.Log(<-waited) // a direct copy needs no help from the peer
		requireIdle(t, "after a reset", us)
	})
}

func TestCloseReturnsEverything(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		nodes := [2]*node{spawn(t, "initiator", setup{child: true}), spawn(t, "target", setup{child: true})}
		var before [2]usage
		for round := range 3 { // the first loads the libraries
			var buffers [2]*buffer
			for i, n := range nodes {
				start.on(n, startArgs{n.name, configOf(r.config())})
				buffers[i] = registered(n, []allocArgs{{Kind: r.local, Size: 20 * mib}, {Kind: r.remote, Size: 20 * mib, Source: r.source}}[i])
			}
			moveFrom(xfer.Write, buffers[0], buffers[1], whole(buffers[0]))
			moveFrom(xfer.Read, buffers[0], buffers[1], scattered(1, mib, 512, 1000, fixed(200)))
			for i, n := range nodes {
				closeAgent.on(n, none{})
				free.on(n, buffers[i].List)
				if round == 0 {
					settle()
					before[i] = measure.on(n, none{})
				} else {
					requireNoGrowth(n, before[i])
				}
			}
		}
	})
}

// requireNoGrowth leaves room for what the Go runtime and malloc keep: threads, and their stacks and arenas.
func requireNoGrowth(n *node, before usage) {
	n.t.Helper()
	var now usage
	for range 200 {
		now = measure.on(n, none{})
		if now.Files <= before.Files && now.Goroutines <= before.Goroutines && now.SharedMappings <= before.SharedMappings &&
			now.Heap < before.Heap+4*mib && now.Threads <= before.Threads+24 && now.Mappings <= before.Mappings+16+8*max(0, now.Threads-before.Threads) {
			n.t.Logf("%s went from %+v to %+v", n.name, before, now)
			return
		}
		time.Sleep(25 * time.Millisecond)
	}
	n.t.Fatalf("%s grew from %+v to %+v", n.name, before, now)
}
