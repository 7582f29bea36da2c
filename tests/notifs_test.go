package tests

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// notifsLost reads the node's events, and adds up the notifications that they report lost.
var notifsLost = cluster.Define("notifications lost", func(h *cluster.Host, _ none) (n int, _ error) {
	for _, event := range h.GetEvents() {
		if event.Kind == xfer.NotifsLost {
			n += event.Count
		}
	}
	return n, nil
})

// closeInitiator is for a Close that may fail, which the end of the test would otherwise report.
func closeInitiator(p *cluster.Pair) error {
	p.Us.Dead = true
	p.T.Cleanup(func() {
		p.Us.Host.Agent = nil
		cluster.ShutDown.On(p.Us, none{})
	})
	return p.Close()
}

func requireNoLoss(p *cluster.Pair) {
	p.T.Helper()
	assert.Zero(p.T, notifsLost.On(p.Us, none{}))
	require.NotContains(p.T, cluster.Logged.On(p.Us, none{}), "notif")
}

func TestCloseWaitsWhileNotificationsAdvance(t *testing.T) {
	p, x := newProxiedPair(t, 2*brief)
	require.NoError(t, p.MakeConnection(t.Context(), "target"))
	x.throttle(25 * time.Millisecond) // they then take more than two timeouts
	const count = 3000
	for i := range count {
		require.NoError(t, p.GenNotif("target", fmt.Appendf(nil, "%1000d", i)))
	}
	require.NoError(t, closeInitiator(p))

	notes := cluster.GetNotifs.On(p.Target, none{})
	require.Equal(t, count, len(notes))
	for i, note := range notes {
		require.Equal(t, fmt.Sprintf("%1000d", i), string(note.Msg))
	}
	requireNoLoss(p)
}

func TestCloseOutlastsAShortOutage(t *testing.T) {
	p, x := newProxiedPair(t, time.Hour)
	require.NoError(t, p.MakeConnection(t.Context(), "target"))
	x.hold(everything)
	require.NoError(t, p.GenNotif("target", []byte("last")))
	defer time.AfterFunc(3*time.Second, func() { x.hold(nil) }).Stop()
	require.NoError(t, closeInitiator(p))
	assert.Equal(t, []xfer.Notif{{From: "initiator", Msg: []byte("last")}}, cluster.GetNotifs.On(p.Target, none{}))
	requireNoLoss(p)
}

func TestCloseReportsWhatItCouldNotDeliver(t *testing.T) {
	const count = 3
	send := func(p *cluster.Pair) {
		for i := range count {
			require.NoError(p.T, p.GenNotif("target", []byte{byte(i)}))
		}
	}
	requireReported := func(p *cluster.Pair) {
		assert.Equal(p.T, count, notifsLost.On(p.Us, none{}))
		assert.Contains(p.T, cluster.Logged.On(p.Us, none{}), "notif")
	}
	t.Run("cut off", func(t *testing.T) {
		p, x := newProxiedPair(t, time.Hour)
		require.NoError(t, p.MakeConnection(t.Context(), "target"))
		x.hold(everything)
		send(p)
		cluster.RequireTyped(t, closeInitiator(p), xfer.ErrUnconfirmed, "target")
		requireReported(p)
	})
	t.Run("dead", func(t *testing.T) {
		p := cluster.NewPair(t, hostRoute, withTimeout(time.Hour))
		require.NoError(t, p.MakeConnection(t.Context(), "target"))
		p.Target.Stop()
		send(p)
		p.Target.Kill()
		require.NoError(t, closeInitiator(p), "nothing can still reach a peer that has exited")
		requireReported(p)
	})
}

func TestNotificationsThatWereReadAreNotReportedLost(t *testing.T) {
	eachRoute(t, []cluster.Route{hostRoute, tcpRoute}, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(4 * kib)
		for i := range 3 {
			require.NoError(t, p.GenNotif("target", []byte{byte(i)}))
			p.Run(p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithNotif([]byte("landed"))))
			cluster.WaitNotifs.On(p.Target, 2)
		}
		remote.RequireCopyOf(local.Seed)
		time.Sleep(300 * time.Millisecond)
		p.Target.Kill()
		cluster.RequireTyped(t, cluster.WaitNotifs.Err(p.Us, 1), xfer.ErrPeerDown)
		require.NoError(t, closeInitiator(p)) // which reports all that is still unconfirmed
		requireNoLoss(p)
	})
}
