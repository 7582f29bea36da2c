package tests

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/xfer"
)

// brief is the timeout of tests that wait for one to pass. The guest with verbs is emulated, and slow.
var brief = map[bool]time.Duration{false: time.Second, true: 8 * time.Second}[onVerbs]

// settle is long enough for something that should not happen to show itself.
func settle() { time.Sleep(150 * time.Millisecond) }

func TestOneLaneDelayedOrBroken(t *testing.T) {
	p, x := newProxiedPair(t, 0)
	local, remote := p.buffers(64 * mib)
	p.move(xfer.Write, local, remote, whole(local))
	req := p.create(xfer.Write, local, remote, whole(local), xfer.WithNotif([]byte("landed")))
	stall := func() {
		x.hold(firstLane)
		p.post(req)
		eventually(t, "the lane to stall", x.holding)
		settle()
		require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
		require.Empty(t, getNotifs.on(p.target, none{}))
	}

	stall()
	x.hold(nil)
	awaitThenCompare.on(p.target, contentArgs{remote.List, content{Seed: local.seed}})
	require.NoError(t, req.Wait(deadline(t)))

	stall()
	x.reset(firstLane)
	requireTyped(t, req.Wait(deadline(t)), xfer.ErrUnconfirmed, "peer is down", "over tcp")
	local.refill()
	p.move(xfer.Write, local, remote, whole(local))
	require.Empty(t, getNotifs.on(p.target, none{}))
}

func TestARouteIsFirstToFindThePeerDead(t *testing.T) {
	p, x := newProxiedPair(t, 0)
	local, remote := p.buffers(mib)
	p.move(xfer.Write, local, remote, []span{{0, 0, 8}}) // this opens no lane for large requests
	x.hold(everything)
	p.target.kill()
	var requests []*agent.Request
	for range 2 { // the second finds the route's failure on record
		requests = append(requests, p.post(p.create(xfer.Write, local, remote, whole(local))))
		settle()
	}
	x.hold(nil)
	for _, req := range requests {
		requireTyped(t, req.Wait(deadline(t)), xfer.ErrPeerDown)
	}
}

// It covers a fence too.
func TestStalledWriteCannotLandLater(t *testing.T) {
	for name, held := range map[string]func(int) bool{"lanes": lanes, "everything": everything} {
		for _, sentinel := range []error{xfer.ErrStale, xfer.ErrFenced} {
			t.Run(name+","+sentinel.Error(), func(t *testing.T) {
				p, x := newProxiedPair(t, 0)
				local, remote := p.buffers(mib)
				req := p.run(p.create(xfer.Write, local, remote, whole(local)))
				x.hold(held)
				p.post(req)
				eventually(t, "the write to stall", x.holding)
				if sentinel == xfer.ErrStale { //nolint:errorlint // the sentinel itself
					deregister.on(p.target, remote.List)
				} else {
					fence.on(p.target, "initiator")
				}
				remote.refill()
				x.hold(nil)
				requireTyped(t, req.Wait(deadline(t)), sentinel)
				settle()
				remote.requireUntouched()
			})
		}
	}
}

func TestOnlyAStalledTransferTimesOut(t *testing.T) {
	p, x := newProxiedPair(t, brief)
	local, remote := p.buffers(mib)
	for _, op := range bothOps {
		x.throttle(50 * time.Millisecond)
		spans := []span{{0, 0, 800 * kib}}
		req := p.run(p.create(op, local, remote, spans))
		requireMoved(op, local, remote, spans)
		t.Log(must(p.GetXferTelemetry(req)).Duration)
		requireTyped(t, p.outcome(req, xfer.WithTimeout(50*time.Millisecond)), xfer.ErrTimeout, "own limit of 50ms")

		x.throttle(0)
		x.hold(lanes)
		requireTyped(t, p.outcome(req, xfer.WithTimeout(0)), xfer.ErrTimeout, "no progress")
		x.hold(nil)
		fence.on(p.target, "initiator")
		local.refill()
		remote.refill()
		p.move(op, local, remote, whole(local))
	}
}

func TestNotificationsSurviveResets(t *testing.T) {
	p, x := newProxiedPair(t, 0)
	_, remote := p.buffers(4 * kib)
	const count = 3000
	for i := range count {
		require.NoError(t, p.GenNotif("target", []byte(strconv.Itoa(i))))
		switch i % 200 {
		case 0:
			p.awaitRecovery(remote)
		case 150:
			x.reset(everything)
		}
	}
	for i, note := range waitNotifs.on(p.target, count) {
		require.Equal(t, strconv.Itoa(i), string(note.Msg))
	}
	p.awaitRecovery(remote)
	require.Empty(t, getNotifs.on(p.target, none{}))
}

func TestSmallRequestPassesALargeOne(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		p := newPair(t, r)
		local, remote := p.buffers(4 * mib)
		small, far := p.buffers(4 * kib)
		busy := p.post(p.create(xfer.Read, local, remote, long(local)))
		awaitChange(local)
		p.move(xfer.Read, small, far, whole(small))
		require.NoError(t, p.GenNotif("target", nil))
		waitNotifs.on(p.target, 1)
		assert.Equal(t, xfer.InProgress, must(p.GetXferStatus(busy)))
	})
}

func TestMutePeerDelaysNoOther(t *testing.T) {
	p := newPair(t, route{backend: "tcp"}, withTimeout(2*brief))
	local, remote := p.buffers(4 * kib)
	mute := newNode(t, "mute", setup{Config: agent.Config{Backends: []string{"tcp"}, Advertise: []string{listenLoopback(t).Addr().String()}}})
	nowhere := registered(mute, allocArgs{Size: 4 * kib})
	loadMD.on(p.us, getMD.on(mute, none{}))

	req := p.post(p.create(xfer.Write, local, nowhere, whole(local)))
	require.NoError(t, p.GenNotif("mute", nil))
	p.move(xfer.Write, local, remote, whole(local))
	require.Equal(t, xfer.InProgress, must(p.GetXferStatus(req)))
	requireTyped(t, req.Wait(deadline(t)), xfer.ErrTimeout, `"mute"`, "FERRY_ADVERTISE")
	assert.Equal(t, 1, p.awaitEvent(xfer.NotifsLost).Count)
}

func TestStagingMemoryIsBounded(t *testing.T) {
	config := agent.Config{Backends: []string{"tcp"}, StagingBytes: 2 * mib}
	hub := newNode(t, "hub", setup{Config: config, child: true})
	memory := registered(hub, allocArgs{Kind: vram, Size: 16 * mib})
	var waits []func()
	for i := range 6 {
		n := newNode(t, strconv.Itoa(i), setup{Config: config})
		local := registered(n, allocArgs{Size: 16 * mib})
		loadMD.on(n, getMD.on(hub, none{}))
		req := post.on(n, postArgs{Op: xfer.Read, Local: local.List, Remote: memory.List, Peer: "hub"})
		waits = append(waits, func() {
			wait.on(n, req)
			local.requireCopyOf(memory.seed)
		})
	}
	for _, wait := range waits {
		wait()
	}
	if fake != nil {
		assert.LessOrEqual(t, pins.on(hub, none{}), 1+4, "the queues, and 2 MiB of buffers")
	}
}

var pins = define("pins", func(*host, none) (int, error) { return fake.Held().Pins, nil })

var floodIdentical = command("flood", func(h *host, n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		err = h.GenNotif("target", []byte("the same"))
	}
	return err
})

func TestUnreadNotifications(t *testing.T) {
	eachRoute(t, []route{hostRoute, {backend: "tcp"}}, func(t *testing.T, r route) {
		p := newPair(t, r)
		local, remote := p.buffers(8)
		before, identical := measure.on(p.target, none{}), scaled(2_000_000)
		if r.backend == "tcp" {
			identical /= 10
		}
		floodIdentical.on(p.us, identical)
		assert.Less(t, measure.on(p.target, none{}).Heap, before.Heap+2*mib)

		msg, distinct := make([]byte, 64*kib), 0
		var err error
		for ; err == nil; distinct++ {
			msg[0]++
			err = p.GenNotif("target", msg)
		}
		requireTyped(t, err, xfer.ErrBacklog)
		requireTyped(t, p.outcome(p.create(xfer.Write, local, remote, whole(local), xfer.WithNotif(msg))), xfer.ErrBacklog)
		assert.Less(t, measure.on(p.target, none{}).Heap, before.Heap+96*mib)
		skipNotifs.on(p.target, identical+distinct-1)
		assert.Empty(t, getNotifs.on(p.target, none{}))
	})
}

var skipNotifs = command("skip notifications", func(h *host, n int) error { return waitNotifs.err(&node{host: h}, n) })
