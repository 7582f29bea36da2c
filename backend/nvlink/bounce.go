package nvlink

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// bounce moves a little of our VRAM to or from ordinary DRAM of another process,
// without waiting for the owner. The GPU copies to or from a slot of pinned
// memory, and the kernel between that and the peer.
type bounce struct {
	host    *resources.Host
	process share.Process

	queue  sched.Queue[struct{}]          // jobs, each of one chunk; its lock guards free
	memory atomic.Pointer[backend.Region] // of them all
	free   []*slot
}

const slots, slotSize = 8, 64 << 10

// slot carries one job at a time.
type slot struct {
	route *bounce
	addr  uint64
	task  *sched.Task[struct{}]
	near  backend.Job       // between our VRAM and the slot
	far   []backend.Segment // between the slot and the peer
}

func (*bounce) Applies(plan *backend.Plan) bool {
	return plan.Bytes <= slotSize && len(plan.Segments) <= share.FewSegments
}

// errNoBounce makes no fallback, since staging takes only a few microseconds more.
const errNoBounce = backend.Expected("process_vm calls cannot reach the peer")

func (b *bounce) Check(plan *backend.Plan) error {
	if err := b.process.Check(plan); errors.Is(err, backend.ErrUnprepared) {
		return err
	} else if err != nil {
		return errNoBounce
	}
	memory := b.memory.Load()
	if memory == nil {
		return backend.ErrUnprepared
	}
	for _, r := range plan.Local {
		if _, err := b.host.GPUs.Opened(r.Device).Reach(memory); err != nil {
			return err
		}
	}
	return nil
}

func (b *bounce) Prepare(ctx context.Context, plan *backend.Plan) error {
	if err := b.process.Prepare(ctx, plan); err != nil {
		if errors.Is(err, xfer.ErrStale) {
			return err
		}
		return errNoBounce
	}
	if err := b.makeSlots(); err != nil {
		return err
	}
	for _, r := range plan.Local {
		if err := b.host.GPUs.ReachHost(b.memory.Load(), r.Device); err != nil {
			return err
		}
	}
	return nil
}

func (b *bounce) makeSlots() error {
	b.queue.Lock()
	defer b.queue.Unlock()
	if b.memory.Load() != nil {
		return nil
	}
	memory, err := b.host.Staging.NewWindow(slots * slotSize)
	if err != nil {
		return err
	}
	for i := range uint64(slots) {
		s := &slot{route: b, addr: memory.Addr + i*slotSize}
		s.near.Owner, s.near.Plan = s, &backend.Plan{LocalKind: memreg.VRAM, Remote: []*backend.Region{memory}}
		b.free = append(b.free, s)
	}
	b.memory.Store(memory)
	return nil
}

func (*bounce) Describe(plan *backend.Plan) backend.Info {
	return backend.Info{
		Mechanism: share.Mechanism(plan.Op), Detail: ", staged through pinned host memory",
		Latency: 11 * time.Microsecond, PerSegment: 150 * time.Nanosecond, GBps: 5,
	}
}

func (b *bounce) Start(job *backend.Job) {
	job.ExpectSoon(gpu.Spin)
	b.queue.Lock()
	b.queue.Add(job)
	b.dispatch()
}

// dispatch gives the next job a slot, if there are both. It releases the lock.
func (b *bounce) dispatch() {
	t, n := b.queue.Next(), len(b.free)
	if t == nil || n == 0 {
		b.queue.Unlock()
		return
	}
	s := b.free[n-1]
	s.task, b.free, t.Cursor = t, b.free[:n-1], sched.Cursor{}
	b.queue.Issue(t)
	b.queue.Unlock()
	s.start()
}

func (b *bounce) Cancel(job *backend.Job) {
	b.queue.Lock()
	defer b.queue.Unlock()
	b.queue.Cancel(job)
}

func (b *bounce) close() {
	if memory := b.memory.Load(); memory != nil {
		memory.Release()
	}
}

func (s *slot) start() {
	plan, near, at := s.task.Job.Plan, s.near.Plan, s.addr
	near.Op, near.Local, near.Bytes = plan.Op, plan.Local, plan.Bytes
	near.Segments, s.far = near.Segments[:0], s.far[:0]
	for _, seg := range plan.Segments {
		near.Segments = append(near.Segments, backend.Segment{Local: seg.Local, Remote: at, Len: seg.Len, L: seg.L})
		s.far = append(s.far, backend.Segment{Local: at, Remote: seg.Remote, Len: seg.Len})
		at += seg.Len
	}
	if plan.Op == xfer.Read {
		if err := s.route.process.Copy(xfer.Read, s.far); err != nil {
			s.JobEnded(err)
			return
		}
	}
	s.route.host.GPUs.Start(&s.near)
}

// JobEnded follows the GPU's part.
func (s *slot) JobEnded(err error) {
	b, t := s.route, s.task
	if err == nil && s.near.Plan.Op == xfer.Write {
		if err = t.Job.Aborted(); err == nil {
			err = b.process.Copy(xfer.Write, s.far)
		}
	}
	s.task, s.near.Plan.Local = nil, nil
	b.queue.Lock()
	b.free = append(b.free, s)
	b.queue.Settle(t, err)
	b.dispatch()
}
