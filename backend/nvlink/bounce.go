package nvlink

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/gpu"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// bounce moves a little of our VRAM to or from ordinary DRAM of another process,
// without waiting for the owner. The GPU copies to or from a slot of pinned
// memory, and the kernel between that and the peer.
type bounce struct {
	host    *backend.Host
	process share.Process

	mu     sync.Mutex                    // held to make the slots
	memory atomic.Pointer[memreg.Region] // of them all
	free   chan *slot
}

const slots, slotSize = 8, 64 << 10

// slot carries one job at a time.
type slot struct {
	route *bounce
	addr  uint64
	job   *backend.Job
	batch gpu.Batch
	near  xfer.Plan      // between our VRAM and the slot
	far   []xfer.Segment // between the slot and the peer
}

func (*bounce) Applies(plan *xfer.Plan) bool {
	return plan.LocalKind == memreg.VRAM && plan.RemoteKind == memreg.DRAM &&
		plan.Bytes <= slotSize && len(plan.Segments) <= share.FewSegments
}

// errNoBounce makes no fallback, since staging takes only a few microseconds more.
const errNoBounce = backend.Expected("process_vm calls cannot reach the peer")

func (b *bounce) Check(plan *xfer.Plan) error {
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
		if err := checkReach(b.host.GPUs.Opened(r.Device), memory); err != nil {
			return err
		}
	}
	return nil
}

func (b *bounce) Prepare(ctx context.Context, plan *xfer.Plan) error {
	if err := b.process.Prepare(ctx, plan); err != nil {
		if errors.Is(b.Check(plan), errNoBounce) {
			return errNoBounce
		}
		return err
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
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.memory.Load() != nil {
		return nil
	}
	memory, err := b.host.Staging.NewWindow(slots * slotSize)
	if err != nil {
		return err
	}
	b.free = make(chan *slot, slots)
	for i := range uint64(slots) {
		s := &slot{route: b, addr: memory.Addr + i*slotSize}
		s.batch.Owner, s.near.LocalKind, s.near.Remote = s, memreg.VRAM, []*memreg.Region{memory}
		b.free <- s
	}
	b.memory.Store(memory)
	return nil
}

func (*bounce) Describe(plan *xfer.Plan) backend.Info {
	return backend.Info{
		Mechanism: share.Mechanism(plan.Op), Detail: ", staged through pinned host memory",
		Latency: 11 * time.Microsecond, PerSegment: 150 * time.Nanosecond, GBps: 5,
	}
}

func (b *bounce) Start(job *backend.Job) {
	job.ExpectSoon(gpu.Spin)
	select {
	case s := <-b.free:
		s.start(job)
	default:
		go func() { (<-b.free).start(job) }()
	}
}

func (*bounce) Reap() {}

func (b *bounce) close() {
	if memory := b.memory.Load(); memory != nil {
		memory.Forget()
	}
}

func (s *slot) start(job *backend.Job) {
	plan, near, at := job.Plan, &s.near, s.addr
	s.job, near.Op, near.Local, near.Bytes = job, plan.Op, plan.Local, plan.Bytes
	near.Segments, s.far = near.Segments[:0], s.far[:0]
	for _, seg := range plan.Segments {
		near.Segments = append(near.Segments, xfer.Segment{Local: seg.Local, Remote: at, Len: seg.Len, L: seg.L})
		s.far = append(s.far, xfer.Segment{Local: at, Remote: seg.Remote, Len: seg.Len})
		at += seg.Len
	}
	if plan.Op == xfer.Read {
		if err := s.route.process.Copy(xfer.Read, s.far); err != nil {
			s.Finish(err)
			return
		}
	}
	s.route.host.GPUs.Start(&s.batch, near)
}

func (s *slot) Aborted() error { return s.job.Aborted() }

// Finish follows the GPU's part.
func (s *slot) Finish(err error) {
	job := s.job
	if err == nil && s.near.Op == xfer.Write {
		if err = job.Aborted(); err == nil {
			err = s.route.process.Copy(xfer.Write, s.far)
		}
	}
	s.job, s.near.Local = nil, nil
	s.route.free <- s
	job.Finish(err)
}
