package gpu

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Batch is a plan on its way through the GPUs. It can be reused once it has finished.
type Batch struct {
	Owner interface {
		// Aborted is asked before each step.
		Aborted() error
		// Finish is called, with no lock held, when no GPU touches the plan's memory any more.
		Finish(error)
	}

	engine *Engine
	tasks  []*task
	left   atomic.Int32
	err    atomic.Pointer[error]
}

// Executor is the ordinal of the GPU that copies for one region of a plan's VRAM side.
//
// That side is the local one if it is VRAM. For a remote region we use our own
// context on its GPU, or on any if that one is hidden from us.
func Executor(plan *xfer.Plan, r *memreg.Region) int {
	if plan.LocalKind == memreg.VRAM {
		return r.Device
	}
	return Nearest(r.GPU)
}

func vramSide(plan *xfer.Plan) []*memreg.Region {
	if plan.LocalKind == memreg.VRAM {
		return plan.Local
	}
	return plan.Remote
}

// Needs calls f for each region and each GPU that has to reach it, until f fails.
func Needs(plan *xfer.Plan, f func(r *memreg.Region, remote bool, ordinal int) error) error {
	var scratch [8]int
	ordinals := scratch[:0]
	vram, other, vramIsRemote := plan.Local, plan.Remote, false
	if plan.LocalKind != memreg.VRAM {
		vram, other, vramIsRemote = other, vram, true
	}
	for _, r := range vram {
		ordinal := Executor(plan, r)
		if err := f(r, vramIsRemote, ordinal); err != nil {
			return err
		}
		if !slices.Contains(ordinals, ordinal) {
			ordinals = append(ordinals, ordinal)
		}
	}
	for _, ordinal := range ordinals {
		for _, r := range other {
			if err := f(r, !vramIsRemote, ordinal); err != nil {
				return err
			}
		}
	}
	return nil
}

// smallBatch is the size up to which a batch takes the queue for small copies.
const smallBatch = 256 << 10

// Start begins a plan, all of whose Needs have a Reach.
func (e *Engine) Start(b *Batch, plan *xfer.Plan) {
	b.engine = e
	n := 0
	for _, r := range vramSide(plan) {
		d := e.Opened(Executor(plan, r))
		if !slices.ContainsFunc(b.tasks[:n], func(t *task) bool { return t.device == d }) {
			if n == len(b.tasks) {
				b.tasks = append(b.tasks, &task{batch: b})
			}
			b.tasks[n].reset(d, plan)
			n++
		}
	}
	tasks := b.tasks[:n]
	if n > 1 {
		split(tasks, plan)
	}
	b.left.Store(int32(n))
	e.busy.Add(int32(n))
	for _, t := range tasks {
		q := &t.device.queues[0]
		if t.left > smallBatch {
			q = &t.device.queues[1+plan.Op]
		}
		q.submit(t) // the last of these may finish b
	}
	e.rouse()
}

func (t *task) reset(d *Device, plan *xfer.Plan) {
	t.device, t.write, t.link, t.seamless = d, plan.Op == xfer.Write, SameGPU, true
	t.rest, t.skip, t.left, t.running, t.issuedAll, t.err = plan.Segments, 0, plan.Bytes, 0, false, nil
	t.deltas, t.reaches = t.deltas[:0], t.reaches[:0]
	note := func(reach *Reach) {
		if t.seamless = t.seamless && reach.Seamless; reach.Link.GBps < t.link.GBps {
			t.link = reach.Link
		}
	}
	// A region without a Reach belongs to another GPU's task.
	for _, r := range plan.Local {
		if reach, _ := d.Reach(r); reach != nil {
			note(reach)
		}
	}
	for _, r := range plan.Remote {
		var delta uint64
		reach, _ := d.Reach(r)
		if reach != nil {
			delta = reach.Delta
			note(reach)
		}
		t.deltas, t.reaches = append(t.deltas, delta), append(t.reaches, reach)
	}
}

// split deals the segments of a plan that spans several GPUs.
func split(tasks []*task, plan *xfer.Plan) {
	side := vramSide(plan)
	for _, t := range tasks {
		t.own, t.left = t.own[:0], 0
		var last *memreg.Region
		var mine bool
		for _, s := range plan.Segments {
			i := s.R
			if plan.LocalKind == memreg.VRAM {
				i = s.L
			}
			if side[i] != last {
				last, mine = side[i], Executor(plan, side[i]) == t.device.Ordinal
			}
			if mine {
				t.own, t.left = append(t.own, s), t.left+s.Len
			}
		}
		t.rest = t.own
	}
}

func (b *Batch) taskEnded(err error) {
	b.engine.busy.Add(-1)
	if err != nil {
		first := err
		b.err.CompareAndSwap(nil, &first)
	}
	if b.left.Add(-1) > 0 {
		return
	}
	if first := b.err.Load(); first != nil {
		err = *first
		b.err.Store(nil)
	}
	b.Owner.Finish(err)
}

// Spin is how long a waiter polls for a GPU copy before it parks. Parking adds
// about 100 µs, which no longer matters beyond this.
const Spin = 4 * time.Millisecond

// Runner runs plans one at a time and waits for each.
type Runner struct {
	batch Batch
	done  chan error
}

type runnerOwner chan error

func (runnerOwner) Aborted() error     { return nil }
func (o runnerOwner) Finish(err error) { o <- err }

// Run is Start and a wait.
func (r *Runner) Run(e *Engine, plan *xfer.Plan) error {
	if r.done == nil {
		r.done = make(chan error, 1)
		r.batch.Owner = runnerOwner(r.done)
	}
	e.Start(&r.batch, plan)
	spin.Until(Spin, func() bool {
		e.Poll()
		return len(r.done) > 0
	})
	return <-r.done
}
