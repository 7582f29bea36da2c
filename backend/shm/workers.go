package shm

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

const minChunk, maxChunk = 128 << 10, 1 << 20

// maxWorkers saturates the memory of the hosts measured.
var maxWorkers = min(runtime.GOMAXPROCS(0), 12)

// copier copies a chunk on the calling thread.
type copier interface {
	copy(t *task, segs []xfer.Segment) error
}

// task is a job that workers share. Their lock guards it.
type task struct {
	job     *backend.Job
	copier  copier
	deltas  []uint64 // for mapped memory
	cursor  xfer.Cursor
	chunk   uint64
	running int
	err     error
}

func taskOf(job *backend.Job, c copier) *task {
	t, _ := job.Scratch.(*task)
	if t == nil {
		t = new(task)
		job.Scratch = t
	}
	t.job, t.copier, t.err, t.cursor = job, c, nil, xfer.NewCursor(job.Plan.Segments)
	t.chunk = min(maxChunk, max(minChunk, portionOf(job.Plan)&^4095))
	return t
}

// portionOf gives each worker a few turns at a plan.
func portionOf(plan *xfer.Plan) uint64 { return plan.Bytes / uint64(4*maxWorkers) }

// workers copies chunks of the queued tasks in turn, so that a small request
// does not wait for a large one. They start on first need.
type workers struct {
	mu      sync.Mutex
	more    sync.Cond
	queue   []*task
	queued  atomic.Bool // lets a spinning worker stay off the lock
	turn    int
	started int
	closed  bool
	running sync.WaitGroup
}

func (w *workers) start(t *task) {
	plan := t.job.Plan
	wanted := min(maxWorkers, 1+max(int(plan.Bytes/t.chunk), len(plan.Segments)/share.ManySegments))
	t.job.ExpectSoonIfShort()

	w.mu.Lock()
	defer w.mu.Unlock()

	w.queue = append(w.queue, t)
	w.queued.Store(true)
	for ; w.started < maxWorkers; w.started++ {
		w.running.Go(w.work)
	}
	for range wanted {
		w.more.Signal()
	}
}

func (w *workers) work() {
	segs := make([]xfer.Segment, share.ManySegments)
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.closed {
		if len(w.queue) == 0 {
			w.idle()
			continue
		}
		w.turn = (w.turn + 1) % len(w.queue)
		t := w.queue[w.turn]
		t.err = cmp.Or(t.err, t.job.Aborted())
		var chunk []xfer.Segment
		if t.err == nil {
			chunk, _ = t.cursor.Next(segs, t.chunk)
		}
		if t.err != nil || t.cursor.Left() == 0 {
			t.cursor = xfer.Cursor{}
			w.queue = slices.Delete(w.queue, w.turn, w.turn+1)
			w.queued.Store(len(w.queue) > 0)
		}
		if len(chunk) > 0 {
			t.running++
			w.mu.Unlock()
			err := t.copier.copy(t, chunk)
			w.mu.Lock()
			t.running--
			t.err = cmp.Or(t.err, err)
		}
		if t.running == 0 && t.cursor.Left() == 0 {
			job, err := t.job, t.err
			w.mu.Unlock()
			job.Finish(err)
			w.mu.Lock()
		}
	}
}

func (w *workers) idle() {
	w.mu.Unlock()
	spin.Until(spin.Brief, w.queued.Load)
	w.mu.Lock()
	if len(w.queue) == 0 && !w.closed {
		w.more.Wait()
	}
}

func (w *workers) close() {
	w.mu.Lock()
	w.closed = true
	w.more.Broadcast()
	w.mu.Unlock()
	w.running.Wait()
}
