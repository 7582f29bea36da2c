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
func (x *crossProcess) Applies(plan *xfer.Plan) bool {
	n := uint64(len(plan.Segments))
	return !plan.HasVRAM() && (n <= 32 || plan.Bytes >= n*packBelow)
}

func (*crossProcess) Describe(plan *xfer.Plan) backend.Info {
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
	t := taskOf(job, x)
	if portion := portionOf(plan); portion >= maxChunk {
		t.chunk = min(2*tableSpan, max(tableSpan, portion&^(tableSpan-1)))
	}
	x.workers.start(t)
}

func (*crossProcess) Reap() {}

func (x *crossProcess) copy(t *task, segs []xfer.Segment) error {
	return x.CopyMany(t.job.Plan.Op, segs)
}
