package tests

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// brief is the timeout of tests that wait for one to pass. The guest with verbs is emulated, and slow.
var brief = map[bool]time.Duration{false: time.Second, true: 8 * time.Second}[onVerbs]

// settle is long enough for something that should not happen to show itself.
func settle() { time.Sleep(150 * time.Millisecond) }

func TestOneLaneDelayedOrBroken(t *testing.T) {
	p, x := newProxiedPair(t, 0)
	local, remote := p.Buffers(64 * mib)
	p.Move(xfer.Write, local, remote, cluster.Whole(local))
	req := p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithNotif([]byte("landed")))
	stall := func() {
		x.hold(firstLane)
		p.Post(req)
		cluster.Eventually(t, "the lane to stall", x.holding)
		settle()
		require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
		require.Empty(t, cluster.GetNotifs.On(p.Target, none{}))
	}

	stall()
	x.hold(nil)
	cluster.AwaitThenCompare.On(p.Target, cluster.ContentArgs{List: remote.List, Content: cluster.Content{Seed: local.Seed}})
	require.NoError(t, req.Wait(cluster.Deadline(t)))

	stall()
	x.reset(firstLane)
	cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrUnconfirmed, "peer is down", "over tcp")
	local.Refill()
	p.Move(xfer.Write, local, remote, cluster.Whole(local))
	require.Empty(t, cluster.GetNotifs.On(p.Target, none{}))
}

func TestARouteIsFirstToFindThePeerDead(t *testing.T) {
	p, x := newProxiedPair(t, 0)
	local, remote := p.Buffers(mib)
	p.Move(xfer.Write, local, remote, []cluster.Span{{0, 0, 8}}) // this opens no lane for large requests
	x.hold(everything)
	p.Target.Kill()
	var requests []*agent.Request
	for range 2 { // the second finds the route's failure on record
		requests = append(requests, p.Post(p.Create(xfer.Write, local, remote, cluster.Whole(local))))
		settle()
	}
	x.hold(nil)
	for _, req := range requests {
		cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrPeerDown)
	}
}

// It covers a fence too.
func TestStalledWriteCannotLandLater(t *testing.T) {
	for name, held := range map[string]func(int) bool{"lanes": lanes, "everything": everything} {
		for _, sentinel := range []error{xfer.ErrStale, xfer.ErrFenced} {
			t.Run(name+","+sentinel.Error(), func(t *testing.T) {
				p, x := newProxiedPair(t, 0)
				local, remote := p.Buffers(mib)
				req := p.Run(p.Create(xfer.Write, local, remote, cluster.Whole(local)))
				x.hold(held)
				p.Post(req)
				cluster.Eventually(t, "the write to stall", x.holding)
				if sentinel == xfer.ErrStale { //nolint:errorlint // the sentinel itself
					cluster.Deregister.On(p.Target, remote.List)
				} else {
					cluster.Fence.On(p.Target, "initiator")
				}
				remote.Refill()
				x.hold(nil)
				cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), sentinel)
				settle()
				remote.RequireUntouched()
			})
		}
	}
}

func TestOnlyAStalledTransferTimesOut(t *testing.T) {
	p, x := newProxiedPair(t, brief)
	local, remote := p.Buffers(mib)
	for _, op := range cluster.BothOps {
		x.throttle(50 * time.Millisecond)
		spans := []cluster.Span{{0, 0, 800 * kib}}
		req := p.Run(p.Create(op, local, remote, spans))
		cluster.RequireMoved(op, local, remote, spans)
		t.Log(must(p.GetXferTelemetry(req)).Duration)
		cluster.RequireTyped(t, p.Outcome(req, xfer.WithTimeout(50*time.Millisecond)), xfer.ErrTimeout, "own limit of 50ms")

		x.throttle(0)
		x.hold(lanes)
		cluster.RequireTyped(t, p.Outcome(req, xfer.WithTimeout(0)), xfer.ErrTimeout, "no progress")
		x.hold(nil)
		cluster.Fence.On(p.Target, "initiator")
		local.Refill()
		remote.Refill()
		p.Move(op, local, remote, cluster.Whole(local))
	}
}

func TestNotificationsSurviveResets(t *testing.T) {
	p, x := newProxiedPair(t, 0)
	_, remote := p.Buffers(4 * kib)
	const count = 3000
	for i := range count {
		require.NoError(t, p.GenNotif("target", []byte(strconv.Itoa(i))))
		switch i % 200 {
		case 0:
			awaitRecovery(p, remote)
		case 150:
			x.reset(everything)
		}
	}
	for i, note := range cluster.WaitNotifs.On(p.Target, count) {
		require.Equal(t, strconv.Itoa(i), string(note.Msg))
	}
	awaitRecovery(p, remote)
	require.Empty(t, cluster.GetNotifs.On(p.Target, none{}))
}

func TestSmallRequestPassesALargeOne(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(4 * mib)
		small, far := p.Buffers(4 * kib)
		busy := p.Post(p.Create(xfer.Read, local, remote, cluster.Long(local)))
		cluster.AwaitChange(local)
		p.Move(xfer.Read, small, far, cluster.Whole(small))
		require.NoError(t, p.GenNotif("target", nil))
		cluster.WaitNotifs.On(p.Target, 1)
		assert.Equal(t, xfer.InProgress, must(p.GetXferStatus(busy)))
	})
}

func TestMutePeerDelaysNoOther(t *testing.T) {
	p := cluster.NewPair(t, cluster.Route{Backend: "tcp"}, withTimeout(2*brief))
	local, remote := p.Buffers(4 * kib)
	mute := cluster.NewNode(t, "mute", cluster.Setup{Config: agent.Config{Backends: []string{"tcp"}, Advertise: []string{listenLoopback(t).Addr().String()}}})
	nowhere := cluster.Registered(mute, cluster.AllocArgs{Size: 4 * kib})
	cluster.LoadMD.On(p.Us, cluster.GetMD.On(mute, none{}))

	req := p.Post(p.Create(xfer.Write, local, nowhere, cluster.Whole(local)))
	require.NoError(t, p.GenNotif("mute", nil))
	p.Move(xfer.Write, local, remote, cluster.Whole(local))
	require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
	cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrTimeout, `"mute"`, "FERRY_ADVERTISE")
	assert.Equal(t, 1, p.AwaitEvent(xfer.NotifsLost).Count)
}

func TestStagingMemoryIsBounded(t *testing.T) {
	config := agent.Config{Backends: []string{"tcp"}, StagingBytes: 2 * mib}
	hub := cluster.NewNode(t, "hub", cluster.Setup{Config: config, Child: true})
	memory := cluster.Registered(hub, cluster.AllocArgs{Kind: vram, Size: 16 * mib})
	var waits []func()
	for i := range 6 {
		n := cluster.NewNode(t, strconv.Itoa(i), cluster.Setup{Config: config})
		local := cluster.Registered(n, cluster.AllocArgs{Size: 16 * mib})
		cluster.LoadMD.On(n, cluster.GetMD.On(hub, none{}))
		req := cluster.Post.On(n, cluster.PostArgs{Op: xfer.Read, Local: local.List, Remote: memory.List, Peer: "hub"})
		waits = append(waits, func() {
			cluster.Wait.On(n, req)
			local.RequireCopyOf(memory.Seed)
		})
	}
	for _, wait := range waits {
		wait()
	}
	if cluster.Fake != nil {
		assert.LessOrEqual(t, pins.On(hub, none{}), 1+4, "the queues, and 2 MiB of buffers")
	}
}

var pins = cluster.Define("pins", func(*cluster.Host, none) (int, error) { return cluster.Fake.Held().Pins, nil })

var floodIdentical = cluster.Command("flood", func(h *cluster.Host, n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		err = h.GenNotif("target", []byte("the same"))
	}
	return err
})

func TestUnreadNotifications(t *testing.T) {
	eachRoute(t, []cluster.Route{hostRoute, {Backend: "tcp"}}, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(8)
		before, identical := measure.On(p.Target, none{}), scaled(2_000_000)
		if r.Backend == "tcp" {
			identical /= 10
		}
		floodIdentical.On(p.Us, identical)
		assert.Less(t, measure.On(p.Target, none{}).Heap, before.Heap+2*mib)

		msg, distinct := make([]byte, 64*kib), 0
		var err error
		for ; err == nil; distinct++ {
			msg[0]++
			err = p.GenNotif("target", msg)
		}
		cluster.RequireTyped(t, err, xfer.ErrBacklog)
		cluster.RequireTyped(t, p.Outcome(p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithNotif(msg))), xfer.ErrBacklog)
		assert.Less(t, measure.On(p.Target, none{}).Heap, before.Heap+96*mib)
		skipNotifs.On(p.Target, identical+distinct-1)
		assert.Empty(t, cluster.GetNotifs.On(p.Target, none{}))
	})
}

var skipNotifs = cluster.Command("skip notifications", func(h *cluster.Host, n int) error {
	_, err := cluster.WaitNotifs.Run(h, n)
	return err
})
