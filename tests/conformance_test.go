package tests

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// TestConformance holds every route to the contract.
func TestConformance(t *testing.T) {
	eachRoute(t, routes(), func(t *testing.T, r route) {
		p := newPair(t, r)
		for _, test := range []struct {
			name string
			run  func(*pair)
		}{
			{"Shapes", shapes},
			{"StagingSizes", stagingSizes},
			{"PreparedLists", preparedLists},
			{"AdjacentAndNestedRegions", adjacentAndNested},
			{"ManyRegions", manyRegions},
			{"DoneMeansLanded", doneMeansLanded},
			{"NotificationFollowsData", notificationFollowsData},
			{"NotificationsInOrder", notificationsInOrder},
			{"ConcurrentRequests", concurrentRequests},
			{"CancelLeavesMemoryAlone", cancelLeavesMemoryAlone},
			{"BadRequests", badRequests},
			{"ReusedAddressIsStale", reusedAddressIsStale},
			{"ReplaceOneRegion", replaceOneRegion},
			{"Fence", fenceEndsEarlierRequests},
			{"OtherDirection", otherDirection},
			{"Invalidate", invalidate},
		} {
			t.Run(test.name, func(t *testing.T) { test.run(p.in(t)) })
		}
		assert.Equal(t, r.fallsBack(), logged.on(p.us, none{}) != "", "the log: %s", logged.on(p.us, none{}))
		events := p.GetEvents()
		// On a slow machine, a cancel can take UCX to be stuck and close it by force.
		for len(events) > 2 && strings.Contains(fmt.Sprint(events[1].Err), "when a request had to end") {
			events = events[2:]
		}
		assert.Equal(t, []xfer.Event{{Peer: "target", Kind: xfer.PeerUp}}, events, "one link served throughout")
	})
}

func shapes(p *pair) {
	const size = 6 * mib
	local, remote := p.buffers(size)
	for name, spans := range map[string][]span{
		"one byte":        {{size - 1, 0, 1}},
		"a page":          {{4096, 8192, 4096}},
		"misaligned":      {{3, 13, 70001}},
		"everything":      whole(local),
		"large and odd":   {{1, 7, size - 9}},
		"pages":           scattered(1, size, 4*kib, 900, fixed(4*kib)),
		"KV blocks":       scattered(2, size, 32*kib, 100, fixed(32*kib)),
		"tiny":            scattered(3, size, 96, 45000, upTo(64)),
		"mixed":           scattered(4, size, 100*kib, 60, upTo(99*kib)),
		"few":             scattered(5, size, 300, 7, upTo(290)),
		"large and small": {{0, 64, 100}, {4096, 4097, 5 * mib}, {size - 50, size - 40, 33}},
		"with empty ones": {{0, 0, 0}, {10, 20, 30}, {size, size, 0}},
	} {
		for _, op := range bothOps {
			p.t.Log(name, op)
			if path := p.move(op, local, remote, spans); name != "tiny" { // which is packed by choice
				require.Equal(p.t, p.route.fallsBack(), path.Fallback, path.Reason)
			}
		}
	}
	local.requireUntouched()
	remote.requireUntouched()
}

// One byte under, at and over each size at which a staged copy changes its way.
func stagingSizes(p *pair) {
	local, remote := p.buffers(4*mib + 2)
	for i, size := range []uint64{16 * kib, 64 * kib, 128 * kib, 256 * kib, 512 * kib, 2 * mib, 4 * mib} {
		for delta := range uint64(3) {
			p.move(bothOps[(i+int(delta))%2], local, remote, []span{{1, 0, size + delta - 1}})
		}
	}
}

func preparedLists(p *pair) {
	const block, count = 1000, 512
	local, remote := p.buffers(3 * block * count)
	ours := must(p.PrepStridedDlist(agent.Local, memreg.Runs{Kind: local.Kind, Runs: []memreg.Run{
		{Addr: local.Descs[0].Addr, Len: block, Stride: block, Count: count / 2},
		{Addr: local.Descs[0].Addr + block*count, Len: block, Stride: 3 * block, Count: count / 2},
	}}))
	var all []span
	for i := range uint64(count) {
		all = append(all, span{0, i * block, block})
	}
	_, list := lists(local, remote, all)
	theirs := must(p.PrepXferDlist("target", list))
	require.Equal(p.t, count, ours.Len())

	for _, op := range bothOps {
		req := must(p.MakeXferReq(op, ours, []int{4, 5, 6, 300, 511}, theirs, []int{10, 11, 12, 0, 13}))
		for range 3 {
			p.run(req)
			requireMoved(op, local, remote, []span{{4000, 10000, 3000}, {(512 + 3*44) * block, 0, block}, {(512 + 3*255) * block, 13000, block}})
		}
		telemetry := must(p.GetXferTelemetry(req))
		require.Equal(p.t, [3]int{5000, 5, 3}, [3]int{int(telemetry.Bytes), telemetry.Descs, telemetry.Segments})
		require.Positive(p.t, telemetry.Duration)
		require.LessOrEqual(p.t, telemetry.Post, telemetry.Duration)
		require.Positive(p.t, must(p.EstimateXferCost(deadline(p.t), req)))
	}

	req := must(p.MakeXferReq(xfer.Write, ours, []int{1}, theirs, []int{2}))
	p.ReleaseDlist(theirs)
	_, err := p.MakeXferReq(xfer.Write, ours, []int{1}, theirs, []int{2})
	requireTyped(p.t, err, xfer.ErrInvalid, "released")
	p.run(req)
	requireMoved(xfer.Write, local, remote, []span{{block, 2 * block, block}})
}

// views allocates plain memory on each side and registers the given parts of it.
func (p *pair) views(size uint64, parts []span) (local, remote *buffer, localParts, remoteParts memreg.List) {
	source := p.route.source
	if source == fromAlloc {
		source = plain
	}
	local = newBuffer(p.us, allocArgs{Kind: p.route.local, Size: size})
	remote = newBuffer(p.target, allocArgs{Kind: p.route.remote, Size: size, Source: source})
	localParts, remoteParts = lists(local, remote, parts)
	register.on(p.us, localParts)
	register.on(p.target, remoteParts)
	p.refresh()
	return local, remote, localParts, remoteParts
}

func adjacentAndNested(p *pair) {
	local, remote, ours, theirs := p.views(3*mib, []span{
		{1, 3, 1001}, {1002, 1004, mib + 5}, {mib + 1007, mib + 1009, mib + 77}, // adjacent
		{2000, 2000, 500}, {500, 500, 9000}, // nested and overlapping
	})
	for _, op := range bothOps {
		require.Equal(p.t, p.route.fallsBack(), p.move(op, local, remote, []span{{5, 3, 2*mib + 1000}}).Fallback, "across two seams")
		require.Equal(p.t, p.route.fallsBack(), p.move(op, local, remote, []span{{2000, 2100, 300}, {900, 990, 200}}).Fallback)
	}
	first := func(l memreg.List) memreg.List { return memreg.List{Kind: l.Kind, Descs: l.Descs[:1]} }
	deregister.on(p.us, first(ours))
	deregister.on(p.target, first(theirs))
	for _, op := range bothOps {
		require.Equal(p.t, p.route.fallsBack(), p.move(op, local, remote, []span{{1002, 1004, 2 * mib}}).Fallback, "the other views live on")
	}
}

func manyRegions(p *pair) {
	const regions, size = 160, 8192
	var parts, spans []span
	for i := range uint64(regions) {
		parts = append(parts, span{i * size, i * size, size - 64})
	}
	for block := range uint64(3) { // region by region would be too kind
		for i := range uint64(regions) {
			spans = append(spans, span{i*size + block*2048, (regions-1-i)*size + block*2050, 2000})
		}
	}
	local, remote, _, _ := p.views(regions*size, parts)
	for _, op := range bothOps {
		p.move(op, local, remote, spans)
	}
}

// TestNeverTorn and TestSourceIsFreeOnSuccess check the same at full size.
func doneMeansLanded(p *pair) {
	local, remote := p.buffers(2_400_000)
	req := p.create(xfer.Write, local, remote, whole(local))
	for range 5 {
		sent := local.seed
		p.run(req)
		local.refill()
		remote.requireCopyOf(sent)
	}
}

var awaitThenCompare = command("await then compare", func(h *host, a contentArgs) error {
	if _, err := waitNotifs.run(h, 1); err != nil {
		return err
	}
	_, err := compare.run(h, a)
	return err
})

func notificationFollowsData(p *pair) {
	local, remote := p.buffers(3 * mib)
	req := p.create(xfer.Write, local, remote, whole(local), xfer.WithNotif([]byte("landed")))
	for range 3 {
		local.refill()
		checked := make(chan error)
		go func() { checked <- awaitThenCompare.err(p.target, contentArgs{remote.List, content{Seed: local.seed}}) }()
		p.post(req) // and nobody on this side polls
		require.NoError(p.t, <-checked)
		<-req.Done()
	}
	p.run(req, xfer.WithNotif(nil))
	p.run(p.create(xfer.Read, local, remote, nil, xfer.WithNotif([]byte{})))
	require.NoError(p.t, p.GenNotif("target", []byte("last")))
	notes := waitNotifs.on(p.target, 2)
	require.Empty(p.t, notes[0].Msg, "an empty request still notifies")
	require.Equal(p.t, xfer.Notif{From: "initiator", Msg: []byte("last")}, notes[1], "each came once")
}

func notificationsInOrder(p *pair) {
	var sent []xfer.Notif
	for i := range 600 {
		msg := fmt.Appendf(nil, "%d", i/3) // with repeats
		if i%50 == 7 {
			msg = bytes.Repeat([]byte{byte(i)}, []int{244, 245, 70000, xfer.MaxNotif}[i/50%4])
		}
		require.NoError(p.t, p.GenNotif("target", msg))
		sent = append(sent, xfer.Notif{From: "initiator", Msg: msg})
	}
	require.True(p.t, assert.ObjectsAreEqual(sent, waitNotifs.on(p.target, len(sent))))

	// The target has never loaded our metadata.
	notify.on(p.target, xfer.Notif{From: "initiator", Msg: []byte("back")})
	require.Equal(p.t, xfer.Notif{From: "target", Msg: []byte("back")}, must(p.WaitNotif(deadline(p.t))))
	require.Empty(p.t, p.GetNotifs())
}

func concurrentRequests(p *pair) {
	const size = 8 * mib
	local, remote := p.buffers(size)
	spans := scattered(9, size, 16*kib, 512, upTo(16*kib))
	for _, op := range bothOps {
		var wg sync.WaitGroup
		for first, n := 0, 1; first < len(spans); first, n = first+n, n%31+2 {
			req := p.create(op, local, remote, spans[first:min(first+n, len(spans))])
			wg.Go(func() { assert.NoError(p.t, errors.Join(p.outcome(req), p.outcome(req), p.ReleaseXferReq(req))) })
		}
		wg.Wait()
		requireMoved(op, local, remote, spans)
	}
}

// repeated is a long request over little memory.
func repeated(b *buffer, times int) (spans []span) {
	for range times {
		spans = append(spans, whole(b)...)
	}
	return spans
}

// long lasts until it is cancelled, on any route.
func long(b *buffer) []span {
	if fake == nil && b.Kind == vram {
		return repeated(b, int(8<<40/b.size()))
	}
	return repeated(b, int(1<<38/b.size()))
}

// awaitChange returns once a transfer has begun to change b.
func awaitChange(b *buffer) {
	b.node.t.Helper()
	eventually(b.node.t, "the transfer to begin", func() bool {
		return compare.err(b.node, contentArgs{b.Slice(0, 4096), content{Seed: b.seed}}) != nil
	})
}

func cancelLeavesMemoryAlone(p *pair) {
	local, remote := p.buffers(4 * mib)
	req := p.post(p.create(xfer.Read, local, remote, long(local), xfer.WithNotif([]byte("never"))))
	requireTyped(p.t, p.PostXferReq(req), xfer.ErrActive)
	awaitChange(local)
	require.NoError(p.t, p.CancelXferReq(req))
	local.refill()
	state, err := p.GetXferStatus(req)
	require.Equal(p.t, xfer.Failed, state)
	requireTyped(p.t, err, xfer.ErrCanceled, "target")

	// This goes behind anything that the read left on its way.
	other, _ := p.buffers(4 * mib)
	p.move(xfer.Read, other, remote, whole(other))
	local.requireUntouched()
	require.Empty(p.t, getNotifs.on(p.target, none{}))
}

func badRequests(p *pair) {
	local, remote := p.buffers(mib)
	good := []span{{0, 0, 4096}, {8192, 8192, 4096}}
	for name, c := range map[string]struct {
		spoil    func(l, r *memreg.List)
		sentinel error
		words    string
	}{
		"unregistered":  {func(l, _ *memreg.List) { l.Descs[1].Addr = 4096 }, xfer.ErrNotRegistered, "local descriptor 1"},
		"overrun":       {func(_, r *memreg.List) { r.Descs[1].Addr += 1 << 50 }, xfer.ErrNotRegistered, "remote descriptor 1"},
		"unequal count": {func(l, _ *memreg.List) { l.Descs = l.Descs[:1] }, xfer.ErrMismatch, "1 local descriptors and 2 remote"},
		"unequal size":  {func(_, r *memreg.List) { r.Descs[1].Len++ }, xfer.ErrMismatch, "descriptor 1"},
		"wrong kind":    {func(_, r *memreg.List) { r.Kind = 1 - r.Kind }, xfer.ErrNotRegistered, "wrong kind or device"},
		"unknown kind":  {func(l, _ *memreg.List) { l.Kind = 9 }, xfer.ErrInvalid, "Kind(9)"},
		"wrong device":  {func(l, _ *memreg.List) { l.Descs[1].Device = 5 }, xfer.ErrNotRegistered, "wrong kind or device"},
		"wrapping":      {func(_, r *memreg.List) { r.Descs[1].Addr = math.MaxUint64 - 100 }, xfer.ErrInvalid, "wraps"},
	} {
		for _, op := range bothOps {
			l, r := lists(local, remote, good)
			c.spoil(&l, &r)
			_, err := p.CreateXferReq(op, l, r, "target")
			p.t.Log(name, err)
			requireTyped(p.t, err, c.sentinel, c.words)
		}
	}
	local.requireUntouched()
	remote.requireUntouched()
}

func reusedAddressIsStale(p *pair) {
	if p.route.source == fromAlloc {
		return // the agent picks the address
	}
	local, remote := p.buffers(2 * mib)
	_, steady := p.buffers(2 * mib)
	used := p.run(p.create(xfer.Read, local, remote, whole(local)))
	local.refill()
	ours, theirs := must(p.PrepXferDlist(agent.Local, local.List)), must(p.PrepXferDlist("target", remote.List))
	// A request over two regions, of which one goes: it must fail whole.
	l, r := lists(local, steady, []span{{0, 0, mib}})
	l.Descs, r.Descs = append(l.Descs, local.Descs[0].Slice(mib, mib)), append(r.Descs, remote.Descs[0].Slice(0, mib))
	both := must(p.CreateXferReq(xfer.Write, l, r, "target"))

	deregister.on(p.target, remote.List)
	free.on(p.target, remote.List)
	again := registered(p.target, allocArgs{Kind: remote.Kind, Size: remote.size(), Source: p.route.source})
	p.t.Log("the address came back:", again.Descs[0] == remote.Descs[0])

	requireTyped(p.t, p.outcome(used), xfer.ErrStale)
	requireTyped(p.t, p.outcome(both), xfer.ErrStale)
	_, err := p.CreateXferReq(xfer.Read, local.List, remote.List, "target")
	requireTyped(p.t, err, xfer.ErrStale)
	p.refresh()
	requireTyped(p.t, p.outcome(used), xfer.ErrStale)
	_, err = p.MakeXferReq(xfer.Read, ours, []int{0}, theirs, []int{0})
	requireTyped(p.t, err, xfer.ErrStale)
	for _, b := range []*buffer{local, steady, again} {
		b.requireUntouched()
	}
	p.move(xfer.Read, local, again, whole(local))

	// The same on our side.
	req := p.create(xfer.Read, local, again, whole(local))
	deregister.on(p.us, local.List)
	requireTyped(p.t, p.outcome(req), xfer.ErrStale)
}

func replaceOneRegion(p *pair) {
	local, remote := p.buffers(4 * mib)
	busy := p.post(p.create(xfer.Write, local, remote, long(local)))
	awaitChange(remote)
	for range 2 {
		l, r := p.buffers(8 * kib)
		p.move(xfer.Write, l, r, whole(l))
		deregister.on(p.target, r.List)
		p.refresh()
	}
	require.Equal(p.t, xfer.InProgress, must(p.GetXferStatus(busy)))
	if err := p.ReleaseXferReq(busy); err != nil {
		requireTyped(p.t, err, xfer.ErrUnconfirmed)
	}
}

func fenceEndsEarlierRequests(p *pair) {
	local, remote := p.buffers(4 * mib)
	req := p.post(p.create(xfer.Write, local, remote, long(local)))
	awaitChange(remote)
	fence.on(p.target, "initiator")
	remote.refill()
	requireTyped(p.t, req.Wait(deadline(p.t)), xfer.ErrFenced)
	p.move(xfer.Read, local, remote, whole(local)) // later requests work, and find the refill intact
}

func otherDirection(p *pair) {
	local, remote := p.buffers(mib)
	loadMD.on(p.target, getMD.on(p.us, none{}))
	path := wait.on(p.target, post.on(p.target, postArgs{xfer.Read, remote.List, local.List, "initiator", "read"}))
	require.Equal(p.t, p.route.backend, path.Backend)
	require.Equal(p.t, "read", string(must(p.WaitNotif(deadline(p.t))).Msg))
	remote.requireCopyOf(local.seed)
}

func invalidate(p *pair) {
	local, remote := p.buffers(4 * mib)
	require.NoError(p.t, p.CheckRemoteMD("target", remote.List))
	req := p.post(p.create(xfer.Read, local, remote, long(local)))
	awaitChange(local)
	require.NoError(p.t, p.InvalidateRemoteMD("target"))
	local.refill()
	state, err := p.GetXferStatus(req)
	require.Equal(p.t, xfer.Failed, state)
	requireTyped(p.t, err, xfer.ErrStale)
	requireTyped(p.t, p.CheckRemoteMD("target", memreg.List{}), xfer.ErrUnknownPeer)

	// Partial metadata brings back only what it names.
	loadMD.on(p.us, getPartialMD.on(p.target, remote.Slice(100, 1)))
	require.Equal(p.t, remote.List, must(p.RemoteList("target", "")))
	requireTyped(p.t, p.outcome(req), xfer.ErrStale)
	p.move(xfer.Read, local, remote, whole(local))
}
