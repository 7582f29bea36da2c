package shm

import (
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/xfer"
)

// crossProcess has the kernel copy straight to or from the peer's process.
type crossProcess struct {
	share.Process
	workers *workers
}

const packBelow = 8 << 10

// Applies leaves lists of small blocks to packing: the kernel pins pages for each block.
func (x *crossProcess) Applies(plan *backend.Plan) bool {
	n := uint64(len(plan.Segments))
	return n <= 32 || plan.Bytes >= n*packBelow
}

func (*crossProcess) Describe(plan *backend.Plan) backend.Info {
	return backend.Info{Mechanism: share.Mechanism(plan.Op), Latency: time.Microsecond, PerSegment: 150 * time.Nanosecond, GBps: 20}
}

// tableSpan is what one page table maps. Threads that make process_vm calls
// within one span queue for its lock.
const tableSpan = 2 << 20

func (x *crossProcess) Start(job *backend.Job) {
	plan := job.Plan
	if plan.Bytes <= minChunk && len(plan.Segments) <= share.FewSegments {
		job.Finish(x.Copy(plan.Op, plan.Segments))
		return
	}
	x.workers.start(job, x)
}

func (x *crossProcess) Cancel(job *backend.Job) { x.workers.cancel(job) }

func (*crossProcess) setUp(t *task, plan *backend.Plan) {
	if portion := portionOf(plan); portion >= maxChunk {
		t.chunk = min(2*tableSpan, max(tableSpan, portion&^(tableSpan-1)))
	}
}

func (x *crossProcess) copy(_ *task, op xfer.Op, segs []backend.Segment) error {
	return x.CopyMany(op, segs)
}
