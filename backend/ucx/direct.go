//go:build cgo

package ucx

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/internal/ucp"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// direct posts one put or get for each segment.
type direct struct {
	conn *conn
	// lastResort takes the small blocks for which packing has failed.
	lastResort bool
}

// Packing wins below these block sizes. The one for RDMA is reckoned from 0.2 µs an operation.
const (
	packBelowRDMA     = 4 << 10
	packBelowEmulated = 128 << 10
)

func (d *direct) Applies(plan *backend.Plan) bool {
	n, below := uint64(len(plan.Segments)), uint64(packBelowRDMA)
	if w := d.conn.out.worker(); w != nil && w.emulated {
		below = packBelowEmulated
	}
	return d.lastResort == (n >= 16 && plan.Bytes < n*below)
}

const errEmulatedVRAM = backend.Expected("UCX's TCP cannot reach VRAM")

func (d *direct) Check(plan *backend.Plan) error {
	w, err := d.conn.dialed()
	if err != nil {
		return err
	} else if w.emulated && plan.HasVRAM() {
		return errEmulatedVRAM
	}
	local, remote := d.conn.registered.Check(plan.Local), d.conn.keys.Check(plan.Remote)
	if errors.Is(local, backend.ErrUnprepared) {
		return cmp.Or(remote, local) // a failure says more
	}
	return cmp.Or(local, remote)
}

func (d *direct) Prepare(ctx context.Context, plan *backend.Plan) error {
	w, err := d.conn.dial(ctx)
	if err != nil {
		return err
	}
	if !d.Applies(plan) {
		return backend.Expected("packing is faster for these blocks")
	} else if w.emulated && plan.HasVRAM() {
		return errEmulatedVRAM
	}
	for _, r := range plan.Local {
		if _, err := d.conn.register(r); err != nil {
			return err
		}
	}
	return d.conn.keys.Fill(ctx, d.conn.peer.Control, plan.Remote, partKey, func(_ *backend.Region, g backend.Grant) (ucp.Key, func(), error) {
		key, err := w.unpack(g.Data)
		return key, func() { w.destroy(key) }, err
	})
}

func (d *direct) Describe(plan *backend.Plan) backend.Info {
	w := d.conn.out.worker()
	info := backend.Info{Mechanism: "put", Detail: w.detail, Latency: 5 * time.Microsecond, PerSegment: 200, GBps: 25}
	if plan.Op == xfer.Read {
		info.Mechanism = "get"
	}
	if w.emulated {
		info.Latency, info.PerSegment, info.GBps = 20*time.Microsecond, 5*time.Microsecond, 3
	}
	return info
}

func (d *direct) Start(job *backend.Job) {
	c, plan := d.conn, job.Plan
	small := plan.Bytes <= 16<<10 && len(plan.Segments) <= 16
	if small {
		job.ExpectSoon(spin.Brief)
	}
	c.out.worker().submit(job, small, func(t *transfer) {
		if plan.LocalKind == memreg.VRAM {
			t.gpu = c.host.GPUs.Opened(plan.Local[0].Device)
		}
		for _, r := range plan.Local {
			t.mems = append(t.mems, c.registered.Value(r).mem)
		}
		for _, r := range plan.Remote {
			t.keys = append(t.keys, c.keys.Value(r))
		}
	})
}

func (d *direct) Cancel(job *backend.Job) { d.conn.out.worker().cancel(job) }
