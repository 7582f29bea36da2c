package shm

import (
	"context"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/xfer"
)

// mapped copies with memmove, to memory that is in our address space: the peer
// is in our process, or its memory came from Alloc.
type mapped struct {
	conn   *conn
	deltas backend.Cache[uint64] // from the owner's addresses to ours
}

func (m *mapped) Applies(plan *backend.Plan) bool {
	return m.conn.peer.SameProcess || fromAlloc(plan.Remote)
}

func fromAlloc(regions []*backend.Region) bool {
	return !slices.ContainsFunc(regions, func(r *backend.Region) bool { return !r.Shared })
}

// exposure counts Alloc memory as ferry's own, which only Free unmaps.
func exposure(plan *backend.Plan) share.Exposure {
	switch {
	case !fromAlloc(plan.Remote):
		return share.BothSides
	case !fromAlloc(plan.Local):
		return share.LocalSide
	}
	return share.Neither
}

func (m *mapped) Check(plan *backend.Plan) error { return m.deltas.Check(plan.Remote) }

func (m *mapped) Prepare(ctx context.Context, plan *backend.Plan) error {
	peer := m.conn.peer
	if peer.SameProcess {
		return m.deltas.Fill(ctx, peer.Control, plan.Remote, partAddress,
			func(*backend.Region, backend.Grant) (uint64, func(), error) { return 0, nil, nil })
	}
	return m.deltas.Fill(ctx, peer.Control, plan.Remote, partFile, func(r *backend.Region, g backend.Grant) (uint64, func(), error) {
		addr, unmap, err := share.Map(r, g)
		return addr - r.Addr, unmap, err
	})
}

func (m *mapped) Describe(*backend.Plan) backend.Info {
	info := backend.Info{Mechanism: "memcpy", Detail: " to mapped memory", Latency: 300, PerSegment: 10 * time.Nanosecond, GBps: 25}
	if m.conn.peer.SameProcess {
		info.Detail = " within the process"
	}
	return info
}

func (m *mapped) Start(job *backend.Job) {
	plan := job.Plan
	if plan.Bytes <= minChunk && len(plan.Segments) <= 256 && len(plan.Remote) <= 16 {
		var scratch [16]uint64
		job.Finish(exposure(plan).Copy(plan.Op, plan.Segments, m.appendDeltas(scratch[:0], plan)))
		return
	}
	m.conn.workers.start(job, m)
}

func (m *mapped) Cancel(job *backend.Job) { m.conn.workers.cancel(job) }

func (m *mapped) appendDeltas(deltas []uint64, plan *backend.Plan) []uint64 {
	for _, r := range plan.Remote {
		deltas = append(deltas, m.deltas.Value(r))
	}
	return deltas
}

func (m *mapped) setUp(t *task, plan *backend.Plan) {
	t.deltas, t.exposure = m.appendDeltas(t.deltas[:0], plan), exposure(plan)
}

func (*mapped) copy(t *task, op xfer.Op, segs []backend.Segment) error {
	return t.exposure.Copy(op, segs, t.deltas)
}
