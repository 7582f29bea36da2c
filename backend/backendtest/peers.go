package backendtest

import (
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func fenceEndsEarlierRequests(p subject) {
	local, remote := p.Buffers(4 * mib)
	req := p.Post(p.Create(xfer.Write, local, remote, cluster.Long(local)))
	cluster.AwaitChange(remote)
	cluster.Fence.On(p.Target, "initiator")
	remote.Refill()
	cluster.RequireTyped(p.T, req.Wait(cluster.Deadline(p.T)), xfer.ErrFenced)
	p.Move(xfer.Read, local, remote, cluster.Whole(local)) // later requests work, and find the refill intact
}

func otherDirection(p subject) {
	local, remote := p.Buffers(mib)
	cluster.LoadMD.On(p.Target, cluster.GetMD.On(p.Us, none{}))
	path := cluster.Wait.On(p.Target, cluster.Post.On(p.Target, cluster.PostArgs{Op: xfer.Read, Local: remote.List, Remote: local.List, Peer: "initiator", Notif: "read"}))
	require.Equal(p.T, p.Route.Backend, path.Backend)
	require.Equal(p.T, "read", string(must(p.WaitNotif(cluster.Deadline(p.T))).Msg))
	remote.RequireCopyOf(local.Seed)
}

func invalidate(p subject) {
	local, remote := p.Buffers(4 * mib)
	require.NoError(p.T, p.CheckRemoteMD(p.Target.Name, remote.List))
	req := p.Post(p.Create(xfer.Read, local, remote, cluster.Long(local)))
	cluster.AwaitChange(local)
	require.NoError(p.T, p.InvalidateRemoteMD(p.Target.Name))
	local.Refill()
	state, err := p.GetXferStatus(req)
	require.Equal(p.T, xfer.Failed, state)
	cluster.RequireTyped(p.T, err, xfer.ErrStale)
	cluster.RequireTyped(p.T, p.CheckRemoteMD(p.Target.Name, memreg.List{}), xfer.ErrUnknownPeer)

	// Partial metadata brings back only what it names.
	cluster.LoadMD.On(p.Us, cluster.GetPartialMD.On(p.Target, remote.Slice(100, 1)))
	require.Equal(p.T, remote.List, must(p.RemoteList(p.Target.Name, "")))
	cluster.RequireTyped(p.T, p.Outcome(req), xfer.ErrStale)
	p.Move(xfer.Read, local, remote, cluster.Whole(local))
}
