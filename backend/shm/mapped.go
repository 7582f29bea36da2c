package shm

import (
	"context"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// mapped copies with memmove, to memory that is in our address space: the peer
// is in our process, or its memory came from Alloc. It keeps each region's delta.
type mapped struct{ conn *conn }

func (m *mapped) Applies(plan *xfer.Plan) bool {
	return !plan.HasVRAM() &&
		(m.conn.peer.SameProcess || !slices.ContainsFunc(plan.Remote, func(r *memreg.Region) bool { return !r.Shared }))
}

func (m *mapped) Check(plan *xfer.Plan) error { return backend.CheckKept(plan, m) }

func (m *mapped) Prepare(ctx context.Context, plan *xfer.Plan) error {
	if m.conn.peer.SameProcess {
		return m.conn.peer.AskAndKeep(ctx, Name, plan, m, partAddress,
			func(*memreg.Region, backend.Grant) (any, func(), error) { return uint64(0), nil, nil })
	}
	return m.conn.peer.AskAndKeep(ctx, Name, plan, m, partFile, func(r *memreg.Region, g backend.Grant) (any, func(), error) {
		addr, unmap, err := share.Map(r, g)
		return addr - r.Addr, unmap, err
	})
}

func (m *mapped) Describe(*xfer.Plan) backend.Info {
	info := backend.Info{Mechanism: "memcpy", Detail: " to mapped memory", Latency: 300, PerSegment: 10 * time.Nanosecond, GBps: 25}
	if m.conn.peer.SameProcess {
		info.Detail = " within the process"
	}
	return info
}

func (m *mapped) Start(job *backend.Job) {
	plan := job.Plan
	deltas := func(into []uint64) []uint64 {
		for _, r := range plan.Remote {
			into = append(into, r.Kept(m).(uint64))
		}
		return into
	}
	if plan.Bytes <= minChunk && len(plan.Segments) <= 256 && len(plan.Remote) <= 16 {
		var scratch [16]uint64
		job.Finish(share.Copy(plan.Op, plan.Segments, deltas(scratch[:0])))
		return
	}
	t := taskOf(job, m)
	t.deltas = deltas(t.deltas[:0])
	m.conn.workers.start(t)
}

func (*mapped) copy(t *task, segs []xfer.Segment) error {
	return share.Copy(t.job.Plan.Op, segs, t.deltas)
}

func (*mapped) Reap() {}
