package tests

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// overlap is memory that two registrations cover, of which one is about to be dropped.
type overlap struct {
	*cluster.Pair
	local, remote *cluster.Buffer
	drop          func() error
}

// eachOverlap tries each way for two lists to share a block, on each side, and drops each list in turn.
func eachOverlap(t *testing.T, block uint64, test func(*testing.T, overlap)) {
	eachRoute(t, []cluster.Route{hostRoute, gpuRoute, ucxRoute, tcpRoute}, func(t *testing.T, r cluster.Route) {
		pair := cluster.NewPair(t, r)
		for _, side := range []string{"local", "remote"} {
			for _, shape := range []string{"same range", "shared descriptor", "view and whole"} {
				for drop := range 2 {
					t.Run(fmt.Sprint(side, ",", shape, ",drop ", drop), func(t *testing.T) {
						test(t, newOverlap(pair.In(t), block, side, shape, drop))
					})
				}
			}
		}
	})
}

func newOverlap(p *cluster.Pair, block uint64, side, shape string, drop int) overlap {
	owner, other := p.Target, p.Us
	if side == "local" {
		owner, other = other, owner
	}
	all := cluster.NewBuffer(owner, cluster.AllocArgs{Kind: p.Route.Local, Size: block + 8*kib})
	shared, b, c := all.Descs[0].Slice(0, block), all.Descs[0].Slice(block, 4*kib), all.Descs[0].Slice(block+4*kib, 4*kib)
	lists := [2]memreg.List{
		{Kind: all.Kind, Descs: []memreg.Desc{shared, b}},
		{Kind: all.Kind, Descs: map[string][]memreg.Desc{"same range": {shared}, "shared descriptor": {c, shared}, "view and whole": all.Descs}[shape]},
	}
	for _, list := range lists {
		cluster.Register.On(owner, list)
	}
	o := overlap{
		Pair:   p,
		local:  cluster.Registered(other, cluster.AllocArgs{Kind: p.Route.Local, Size: block}),
		remote: &cluster.Buffer{List: all.Slice(0, block), Node: owner, Seed: all.Seed},
		drop:   func() error { return cluster.Deregister.Err(owner, lists[drop]) },
	}
	if side == "local" {
		o.local, o.remote = o.remote, o.local
	}
	p.Refresh()
	return o
}

// The initiator loads no metadata after the drop.
func TestRangeThatIsStillRegisteredIsNotStale(t *testing.T) {
	eachOverlap(t, 64*kib, func(t *testing.T, o overlap) {
		spans := cluster.Whole(o.local)
		used, unused := o.Run(o.Create(xfer.Read, o.local, o.remote, spans)), o.Create(xfer.Write, o.local, o.remote, spans)
		cluster.RequireMoved(xfer.Read, o.local, o.remote, spans)
		ours, theirs := must(o.PrepXferDlist(agent.Local, o.local.List)), must(o.PrepXferDlist("target", o.remote.List))
		require.NoError(t, o.drop())

		o.Run(used)
		cluster.RequireMoved(xfer.Read, o.local, o.remote, spans)
		o.Run(unused)
		cluster.RequireMoved(xfer.Write, o.local, o.remote, spans)
		for _, op := range cluster.BothOps {
			prepared, err := o.MakeXferReq(op, ours, []int{0}, theirs, []int{0})
			require.NoError(t, err)
			o.Run(prepared)
			cluster.RequireMoved(op, o.local, o.remote, spans)
			o.Move(op, o.local, o.remote, spans)
		}
	})
}

// DeregisterMem may wait for the transfer or not, but it must not end it.
func TestTransferOutlivesOneOfTwoRegistrations(t *testing.T) {
	eachOverlap(t, 4*mib, func(t *testing.T, o overlap) {
		req := o.Post(o.Create(xfer.Write, o.local, o.remote, cluster.Long(o.local)))
		cluster.AwaitChange(o.remote)
		dropped := make(chan error, 1)
		go func() { dropped <- o.drop() }()
		settle()
		state, err := o.GetXferStatus(req)
		require.Equal(t, xfer.InProgress, state, err)
		o.remote.Refill()
		cluster.AwaitChange(o.remote)

		if err := o.CancelXferReq(req); err != nil {
			cluster.RequireTyped(t, err, xfer.ErrUnconfirmed)
		}
		cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrCanceled)
		require.NoError(t, <-dropped)
		o.Run(o.Create(xfer.Write, o.local, o.remote, cluster.Whole(o.local)))
		o.remote.RequireCopyOf(o.local.Seed)
	})
}
