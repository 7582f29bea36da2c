package shm

import (
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

const minChunk, maxChunk = 128 << 10, 1 << 20

// maxWorkers saturates the memory of the hosts measured.
var maxWorkers = min(spin.Cores(), 12)

// copier is a route that the workers serve.
type copier interface {
	// setUp adjusts a new task.
	setUp(t *task, plan *backend.Plan)
	// copy moves a chunk on the calling thread.
	copy(t *task, op xfer.Op, segs []backend.Segment) error
}

// task is what the workers keep for a job.
type task struct {
	copier copier
	chunk  uint64
	// For mapped memory:
	deltas   []uint64
	exposure share.Exposure
}

// portionOf gives each worker a few turns at a plan.
func portionOf(plan *backend.Plan) uint64 { return plan.Bytes / uint64(4*maxWorkers) }

// workers copies the chunks of a queue on several threads, which start on first need.
type workers struct {
	queue   sched.Queue[task] // its lock guards the rest
	more    sync.Cond
	queued  atomic.Bool // lets a spinning worker stay off the lock
	started int
	closed  bool
	running sync.WaitGroup
}

func (w *workers) start(job *backend.Job, c copier) {
	plan := job.Plan
	job.ExpectSoonIfShort()
	w.queue.Lock()
	defer w.queue.Unlock()
	t := &w.queue.Add(job).State
	t.copier, t.chunk = c, min(maxChunk, max(minChunk, portionOf(plan)&^4095))
	c.setUp(t, plan)
	w.queued.Store(true)
	for ; w.started < maxWorkers; w.started++ {
		w.running.Go(w.work)
	}
	for range min(maxWorkers, 1+max(int(plan.Bytes/t.chunk), len(plan.Segments)/share.ManySegments)) {
		w.more.Signal()
	}
}

func (w *workers) cancel(job *backend.Job) {
	w.queue.Lock()
	defer w.queue.Unlock()
	w.queue.Cancel(job)
}

func (w *workers) work() {
	segs, q := make([]backend.Segment, share.ManySegments), &w.queue
	q.Lock()
	defer q.Unlock()
	for !w.closed {
		t := q.Next()
		if t == nil {
			w.idle()
			continue
		}
		chunk, _ := t.Next(segs, t.State.chunk)
		q.Issue(t)
		q.Unlock()
		err := t.State.copier.copy(&t.State, t.Job.Plan.Op, chunk)
		q.Lock()
		q.Settle(t, err)
	}
}

// idle is called, and returns, with the lock held.
func (w *workers) idle() {
	w.queued.Store(false)
	w.queue.Unlock()
	spin.Until(spin.Brief, w.queued.Load)
	w.queue.Lock()
	if w.queue.Waiting() == 0 && !w.closed {
		w.more.Wait()
	}
}

func (w *workers) close() {
	w.queue.Lock()
	w.closed = true
	w.more.Broadcast()
	w.queue.Unlock()
	w.running.Wait()
}
