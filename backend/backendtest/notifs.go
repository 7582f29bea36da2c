package backendtest

import (
	"bytes"
	"fmt"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

func notificationFollowsData(p subject) {
	local, remote := p.Buffers(3 * mib)
	req := p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithNotif([]byte("landed")))
	for range 3 {
		local.Refill()
		checked := make(chan error)
		go func() {
			checked <- cluster.AwaitThenCompare.Err(p.Target, cluster.ContentArgs{List: remote.List, Content: cluster.Content{Seed: local.Seed}})
		}()
		p.Post(req) // and nobody on this side polls
		require.NoError(p.T, <-checked)
		<-req.Done()
	}
	p.Run(req, xfer.WithNotif(nil))
	p.Run(p.Create(xfer.Read, local, remote, nil, xfer.WithNotif([]byte{})))
	require.NoError(p.T, p.GenNotif(p.Target.Name, []byte("last")))
	notes := cluster.WaitNotifs.On(p.Target, 2)
	require.Empty(p.T, notes[0].Msg, "an empty request still notifies")
	require.Equal(p.T, xfer.Notif{From: "initiator", Msg: []byte("last")}, notes[1], "each came once")
}

func notificationsInOrder(p subject) {
	var sent []xfer.Notif
	for i := range 600 {
		msg := fmt.Appendf(nil, "%d", i/3) // with repeats
		if i%50 == 7 {
			msg = bytes.Repeat([]byte{byte(i)}, []int{244, 245, 70000, xfer.MaxNotif}[i/50%4])
		}
		require.NoError(p.T, p.GenNotif(p.Target.Name, msg))
		sent = append(sent, xfer.Notif{From: "initiator", Msg: msg})
	}
	require.True(p.T, assert.ObjectsAreEqual(sent, cluster.WaitNotifs.On(p.Target, len(sent))))

	// The target has never loaded our metadata.
	cluster.Notify.On(p.Target, xfer.Notif{From: "initiator", Msg: []byte("back")})
	require.Equal(p.T, xfer.Notif{From: p.Target.Name, Msg: []byte("back")}, must(p.WaitNotif(cluster.Deadline(p.T))))
	require.Empty(p.T, p.GetNotifs())
}
