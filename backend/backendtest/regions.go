package backendtest

import (
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// views allocates plain memory on each side and registers the given parts of it.
func views(p subject, size uint64, parts []cluster.Span) (local, remote *cluster.Buffer, localParts, remoteParts memreg.List) {
	source := p.Route.Source
	if source == cluster.FromAlloc {
		source = cluster.Plain
	}
	local = cluster.NewBuffer(p.Us, cluster.AllocArgs{Kind: p.Route.Local, Size: size})
	remote = cluster.NewBuffer(p.Target, cluster.AllocArgs{Kind: p.Route.Remote, Size: size, Source: source})
	localParts, remoteParts = cluster.Lists(local, remote, parts)
	cluster.Register.On(p.Us, localParts)
	cluster.Register.On(p.Target, remoteParts)
	p.Refresh()
	return local, remote, localParts, remoteParts
}

func adjacentAndNested(p subject) {
	local, remote, ours, theirs := views(p, 3*mib, []cluster.Span{
		{1, 3, 1001}, {1002, 1004, mib + 5}, {mib + 1007, mib + 1009, mib + 77}, // adjacent
		{2000, 2000, 500}, {500, 500, 9000}, // nested and overlapping
	})
	for _, op := range cluster.BothOps {
		require.Equal(p.T, p.fallback, p.Move(op, local, remote, []cluster.Span{{5, 3, 2*mib + 1000}}).Fallback, "across two seams")
		require.Equal(p.T, p.fallback, p.Move(op, local, remote, []cluster.Span{{2000, 2100, 300}, {900, 990, 200}}).Fallback)
	}
	first := func(l memreg.List) memreg.List { return memreg.List{Kind: l.Kind, Descs: l.Descs[:1]} }
	cluster.Deregister.On(p.Us, first(ours))
	cluster.Deregister.On(p.Target, first(theirs))
	for _, op := range cluster.BothOps {
		require.Equal(p.T, p.fallback, p.Move(op, local, remote, []cluster.Span{{1002, 1004, 2 * mib}}).Fallback, "the other views live on")
	}
}

func manyRegions(p subject) {
	const regions, size = 160, 8192
	var parts, spans []cluster.Span
	for i := range uint64(regions) {
		parts = append(parts, cluster.Span{i * size, i * size, size - 64})
	}
	for block := range uint64(3) { // region by region would be too kind
		for i := range uint64(regions) {
			spans = append(spans, cluster.Span{i*size + block*2048, (regions-1-i)*size + block*2050, 2000})
		}
	}
	local, remote, _, _ := views(p, regions*size, parts)
	for _, op := range cluster.BothOps {
		p.Move(op, local, remote, spans)
	}
}

func reusedAddressIsStale(p subject) {
	if p.Route.Source == cluster.FromAlloc {
		return // the agent picks the address
	}
	local, remote := p.Buffers(2 * mib)
	_, steady := p.Buffers(2 * mib)
	used := p.Run(p.Create(xfer.Read, local, remote, cluster.Whole(local)))
	local.Refill()
	ours, theirs := must(p.PrepXferDlist(agent.Local, local.List)), must(p.PrepXferDlist(p.Target.Name, remote.List))
	// A request over two regions, of which one goes: it must fail whole.
	l, r := cluster.Lists(local, steady, []cluster.Span{{0, 0, mib}})
	l.Descs, r.Descs = append(l.Descs, local.Descs[0].Slice(mib, mib)), append(r.Descs, remote.Descs[0].Slice(0, mib))
	both := must(p.CreateXferReq(xfer.Write, l, r, p.Target.Name))

	cluster.Deregister.On(p.Target, remote.List)
	cluster.Free.On(p.Target, remote.List)
	again := cluster.Registered(p.Target, cluster.AllocArgs{Kind: remote.Kind, Size: remote.Size(), Source: p.Route.Source})
	p.T.Log("the address came back:", again.Descs[0] == remote.Descs[0])

	cluster.RequireTyped(p.T, p.Outcome(used), xfer.ErrStale)
	cluster.RequireTyped(p.T, p.Outcome(both), xfer.ErrStale)
	_, err := p.CreateXferReq(xfer.Read, local.List, remote.List, p.Target.Name)
	cluster.RequireTyped(p.T, err, xfer.ErrStale)
	p.Refresh()
	cluster.RequireTyped(p.T, p.Outcome(used), xfer.ErrStale)
	_, err = p.MakeXferReq(xfer.Read, ours, []int{0}, theirs, []int{0})
	cluster.RequireTyped(p.T, err, xfer.ErrStale)
	for _, b := range []*cluster.Buffer{local, steady, again} {
		b.RequireUntouched()
	}
	p.Move(xfer.Read, local, again, cluster.Whole(local))

	// The same on our side.
	req := p.Create(xfer.Read, local, again, cluster.Whole(local))
	cluster.Deregister.On(p.Us, local.List)
	cluster.RequireTyped(p.T, p.Outcome(req), xfer.ErrStale)
}

func replaceOneRegion(p subject) {
	local, remote := p.Buffers(4 * mib)
	busy := p.Post(p.Create(xfer.Write, local, remote, cluster.Long(local)))
	cluster.AwaitChange(remote)
	for range 2 {
		l, r := p.Buffers(8 * kib)
		p.Move(xfer.Write, l, r, cluster.Whole(l))
		cluster.Deregister.On(p.Target, r.List)
		p.Refresh()
	}
	require.Equal(p.T, xfer.InProgress, must(p.GetXferStatus(busy)))
	if err := p.ReleaseXferReq(busy); err != nil {
		cluster.RequireTyped(p.T, err, xfer.ErrUnconfirmed)
	}
}

func staleAfterDeregistration(p subject) {
	local, remote := p.Buffers(2 * mib)
	used := p.Run(p.Create(xfer.Read, local, remote, cluster.Whole(local)))
	unused := p.Create(xfer.Write, local, remote, cluster.Whole(local))
	local.Refill()
	cluster.Deregister.On(p.Target, remote.List)
	for _, req := range []*agent.Request{used, unused} {
		cluster.RequireTyped(p.T, p.Outcome(req), xfer.ErrStale)
	}
	local.RequireUntouched()
	remote.RequireUntouched()

	cluster.Register.On(p.Target, remote.List)
	p.Refresh()
	p.Move(xfer.Write, local, remote, cluster.Whole(local))
}
