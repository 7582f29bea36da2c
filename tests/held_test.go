package tests

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// briefly calls f with a deadline that is meant to pass.
func briefly(f func(context.Context) error) error { return cluster.Within(brief/5, f) }

func TestRegisteringAgainDoesNotForgetAHolder(t *testing.T) {
	eachRoute(t, slices.DeleteFunc(faultRoutes(), ownerCopies), func(t *testing.T, r cluster.Route) {
		p, memory, request := writeInto(t, r)
		p.Target.Stop()
		deregister := func(ctx context.Context) error { return p.DeregisterMem(ctx, memory.List) }
		cluster.RequireTyped(t, briefly(deregister), xfer.ErrHeld, `"writer"`)
		cluster.Register.On(p.Us, memory.List)
		cluster.RequireTyped(t, briefly(deregister), xfer.ErrHeld, `"writer"`)

		p.Target.Resume()
		require.NoError(t, p.FencePeer(cluster.Deadline(t), "writer")) // or the deregistration would wait for the whole write
		cluster.Deregister.On(p.Us, memory.List)
		memory.Refill()
		require.Error(t, cluster.Wait.Err(p.Target, request))
		settle()
		memory.RequireUntouched()
	})
}

// allocated is a buffer from Alloc in the initiator, and the call that frees it.
func allocated(p *cluster.Pair, size uint64) (b *cluster.Buffer, free func(context.Context) error) {
	buf := must(p.Alloc(dram, size))
	b = &cluster.Buffer{List: buf.List, Node: p.Us}
	b.Refill()
	return b, func(ctx context.Context) error { return p.Free(ctx, buf) }
}

// readInto begins a read that lasts until it is cancelled.
func readInto(p *cluster.Pair, local *cluster.Buffer) *agent.Request {
	_, remote := p.Buffers(local.Size())
	req := p.Post(p.Create(xfer.Read, local, remote, cluster.Long(local)))
	cluster.AwaitChange(local)
	return req
}

func TestSecondFreeWaitsForTheTransferToo(t *testing.T) {
	p := cluster.NewPair(t, hostRoute)
	local, free := allocated(p, 4*mib)
	req := readInto(p, local)
	first := make(chan error, 1)
	go func() { first <- cluster.Within(cluster.Patience, free) }()
	settle()

	cluster.RequireTyped(t, briefly(free), xfer.ErrHeld)
	local.Refill()
	cluster.AwaitChange(local)
	require.NoError(t, p.CancelXferReq(req))
	require.NoError(t, <-first)
}

func TestFreeWaitsForAViewThatIsStillHeld(t *testing.T) {
	p := cluster.NewPair(t, hostRoute)
	whole, free := allocated(p, 8*mib)
	view := &cluster.Buffer{List: whole.Slice(0, 4*mib), Node: p.Us, Seed: whole.Seed}
	cluster.Deregister.On(p.Us, whole.List)
	cluster.Register.On(p.Us, view.List)
	req := readInto(p, view)

	cluster.RequireTyped(t, briefly(func(ctx context.Context) error { return p.DeregisterMem(ctx, view.List) }), xfer.ErrHeld)
	cluster.RequireTyped(t, briefly(free), xfer.ErrHeld)
	view.Refill()
	cluster.AwaitChange(view)
	require.NoError(t, p.CancelXferReq(req))
	cluster.Deregister.On(p.Us, view.List)
	require.NoError(t, cluster.Within(cluster.Patience, free))
}

// The Device of DRAM is only a number, so both registrations are of the same memory.
func TestFreeSeesARegistrationUnderAnotherDevice(t *testing.T) {
	p := cluster.NewPair(t, hostRoute)
	_, remote := p.Buffers(mib)
	buffer, free := allocated(p, mib)
	alias := &cluster.Buffer{List: buffer.Slice(0, mib), Node: p.Us, Seed: buffer.Seed}
	alias.Descs[0].Device = 1
	cluster.Register.On(p.Us, alias.List)

	cluster.RequireTyped(t, briefly(free), xfer.ErrHeld)
	p.Move(xfer.Read, alias, remote, cluster.Whole(alias))
	cluster.Deregister.On(p.Us, alias.List)
	require.NoError(t, cluster.Within(cluster.Patience, free))
}
