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

func (d *direct) Applies(plan *xfer.Plan) bool {
	n, below := uint64(len(plan.Segments)), uint64(packBelowRDMA)
	if w, _ := d.conn.out.check(); w != nil && w.emulated {
		below = packBelowEmulated
	}
	return d.lastResort == (n >= 16 && plan.Bytes < n*below)
}

const errEmulatedVRAM = backend.Expected("UCX's TCP cannot reach VRAM")

func (d *direct) Check(plan *xfer.Plan) error {
	w, err := d.conn.out.check()
	if err != nil {
		return err
	} else if w.emulated && plan.HasVRAM() {
		return errEmulatedVRAM
	}
	for _, r := range plan.Local {
		if reg, why := d.conn.registered(r); why != nil {
			return why
		} else if reg == nil {
			err = backend.ErrUnprepared
		}
	}
	return cmp.Or(backend.CheckKept(plan, w), err)
}

func (d *direct) Prepare(ctx context.Context, plan *xfer.Plan) error {
	w, err := d.conn.dial(ctx, plan.Remote[0])
	if err != nil {
		return err
	} else if !d.Applies(plan) {
		return backend.Expected("packing is faster for these blocks")
	} else if err := d.Check(plan); !errors.Is(err, backend.ErrUnprepared) {
		return err
	}
	for _, r := range plan.Local {
		if _, err := d.conn.register(r); err != nil {
			return err
		}
	}
	return d.conn.peer.AskAndKeep(ctx, Name, plan, w, partKey, func(_ *memreg.Region, g backend.Grant) (any, func(), error) {
		key, err := w.unpack(g.Data)
		return key, func() { w.destroy(key) }, err
	})
}

func (d *direct) Describe(plan *xfer.Plan) backend.Info {
	w, _ := d.conn.out.check()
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
	t, _ := job.Scratch.(*task)
	if t == nil {
		t = &task{owner: job}
		job.Scratch = t
	}
	plan := job.Plan
	w, _ := d.conn.out.check()
	t.write, t.cursor, t.gpu, t.mems, t.keys = plan.Op == xfer.Write, xfer.NewCursor(plan.Segments), nil, t.mems[:0], t.keys[:0]
	if plan.LocalKind == memreg.VRAM {
		t.gpu = d.conn.host.GPUs.Opened(plan.Local[0].Device)
	}
	for _, r := range plan.Local {
		reg, _ := d.conn.registered(r)
		t.mems = append(t.mems, reg.mem)
	}
	for _, r := range plan.Remote {
		t.keys = append(t.keys, r.Kept(w).(ucp.Key))
	}
	small := plan.Bytes <= 16<<10 && len(plan.Segments) <= 16
	if small {
		job.ExpectSoon(spin.Brief)
	}
	w.submit(t, small)
}

func (d *direct) Reap() {
	w, _ := d.conn.out.check()
	w.reap()
}
