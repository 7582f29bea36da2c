package backendtest

import (
	"math"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func cancelLeavesMemoryAlone(p subject) {
	local, remote := p.Buffers(4 * mib)
	req := p.Post(p.Create(xfer.Read, local, remote, cluster.Long(local), xfer.WithNotif([]byte("never"))))
	cluster.RequireTyped(p.T, p.PostXferReq(req), xfer.ErrActive)
	cluster.AwaitChange(local)
	require.NoError(p.T, p.CancelXferReq(req))
	local.Refill()
	state, err := p.GetXferStatus(req)
	require.Equal(p.T, xfer.Failed, state)
	cluster.RequireTyped(p.T, err, xfer.ErrCanceled, p.Target.Name)

	// This goes behind anything that the read left on its way.
	other, _ := p.Buffers(4 * mib)
	p.Move(xfer.Read, other, remote, cluster.Whole(other))
	local.RequireUntouched()
	require.Empty(p.T, cluster.GetNotifs.On(p.Target, none{}))
}

func badRequests(p subject) {
	local, remote := p.Buffers(mib)
	good := []cluster.Span{{0, 0, 4096}, {8192, 8192, 4096}}
	for name, c := range map[string]struct {
		spoil    func(l, r *memreg.List)
		sentinel error
		words    string
	}{
		"unregistered":  {func(l, _ *memreg.List) { l.Descs[1].Addr = 4096 }, xfer.ErrNotRegistered, "local descriptor 1"},
		"overrun":       {func(_, r *memreg.List) { r.Descs[1].Addr += 1 << 50 }, xfer.ErrNotRegistered, "remote descriptor 1"},
		"unequal count": {func(l, _ *memreg.List) { l.Descs = l.Descs[:1] }, xfer.ErrMismatch, "1 local descriptors and 2 remote"},
		"unequal size":  {func(_, r *memreg.List) { r.Descs[1].Len++ }, xfer.ErrMismatch, "descriptor 1"},
		"wrong kind":    {func(_, r *memreg.List) { r.Kind = otherKind(r.Kind) }, xfer.ErrNotRegistered, "wrong kind or device"},
		"unknown kind":  {func(l, _ *memreg.List) { l.Kind = 255 }, xfer.ErrInvalid, "Kind(255)"},
		"wrong device":  {func(l, _ *memreg.List) { l.Descs[1].Device = 5 }, xfer.ErrNotRegistered, "wrong kind or device"},
		"wrapping":      {func(_, r *memreg.List) { r.Descs[1].Addr = math.MaxUint64 - 100 }, xfer.ErrInvalid, "wraps"},
	} {
		for _, op := range cluster.BothOps {
			l, r := cluster.Lists(local, remote, good)
			c.spoil(&l, &r)
			_, err := p.CreateXferReq(op, l, r, p.Target.Name)
			p.T.Log(name, err)
			cluster.RequireTyped(p.T, err, c.sentinel, c.words)
		}
	}
	local.RequireUntouched()
	remote.RequireUntouched()
}

func otherKind(kind memreg.Kind) memreg.Kind {
	if kind == memreg.DRAM {
		return memreg.VRAM
	}
	return memreg.DRAM
}
