//go:build cgo

package ucx

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/gpu"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/internal/ucp"
	"github.com/ferryxfer/ferry/xfer"
)

const (
	// A batch is at most this much, so that requests take turns and a cancel takes effect soon.
	batchBytes = 1 << 20
	batchOps   = 256
	// abortAfter is how long an aborted request waits on an endpoint that makes no progress.
	abortAfter = time.Second
)

// worker drives one UCP worker from a goroutine that parks on its descriptor.
type worker struct {
	conn    *conn
	address []byte
	// These are set once the endpoint has been proven.
	proven   bool
	detail   string
	emulated bool // UCX's TCP stands in for RDMA

	watch   backend.Watch
	unwatch func()
	unhook  func() bool
	done    chan struct{}

	mu      sync.Mutex
	ucp     *ucp.Worker
	queue   []*task // those with more to post
	turn    int
	batches [ucp.Batches]*task
	busy    int // batches in flight
	moved   time.Duration
	parked  bool
	reaping bool
	gpu     *gpu.Device // once VRAM has been posted, UCX may need its context
	err     error
	segs    [batchOps]xfer.Segment
	ops     [batchOps]ucp.Op
}

// task is a job, or one copy of a window. The worker's lock guards it.
type task struct {
	owner interface {
		Aborted() error
		Finish(error)
	}
	write  bool
	gpu    *gpu.Device // if the local memory is VRAM
	cursor xfer.Cursor
	mems   []ucp.Mem // by local region
	keys   []ucp.Key // by remote region

	running int
	posted  bool // nothing more will be
	dirty   bool // a put may not have landed
	err     error
	next    *task
}

func (c *conn) newWorker() (*worker, error) {
	if err := c.start(); err != nil {
		return nil, err
	}
	w := &worker{conn: c, done: make(chan struct{})}
	var err error
	if w.ucp, err = c.context.NewWorker(); err != nil {
		return nil, withLockLimit(err)
	}
	if w.address, err = w.ucp.Address(); err != nil {
		w.ucp.Close()
		return nil, err
	}
	w.watch.Quiet = w.quiet
	w.unwatch = c.peer.Watch(&w.watch)
	w.unhook = context.AfterFunc(c.peer.Context, func() { w.fail(context.Cause(c.peer.Context)) })
	go w.run()
	return w, nil
}

func (w *worker) close() {
	w.unhook()
	w.unwatch()
	w.stop(xfer.ErrClosed, false)
	<-w.done
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ucp.Close()
}

// locked runs f unless the worker has failed.
func (w *worker) locked(f func() error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err != nil {
		return w.err
	}
	defer w.rouse()
	return f()
}

func (w *worker) unpack(packed []byte) (key ucp.Key, err error) {
	err = w.locked(func() error {
		key, err = w.ucp.Unpack(packed)
		return err
	})
	return key, err
}

func (w *worker) destroy(key ucp.Key) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.ucp.Destroy(key)
}

func (w *worker) rouse() {
	if w.parked {
		w.parked = false
		w.ucp.Signal()
	}
}

// submit queues t. With inline set, its first batch is posted by the caller.
func (w *worker) submit(t *task, inline bool) {
	t.running, t.posted, t.dirty, t.err = 0, false, false, nil
	w.mu.Lock()
	if err := w.err; err != nil {
		w.mu.Unlock()
		t.owner.Finish(xfer.Errorf(xfer.ErrPeerDown, "%w", err))
		return
	}
	if w.busy == 0 {
		w.progressed()
	}
	w.queue, w.gpu = append(w.queue, t), cmp.Or(t.gpu, w.gpu)
	if inline && w.gpu == nil && w.busy == 0 && len(w.queue) == 1 {
		w.post(slices.Index(w.batches[:], nil))
	}
	w.rouse()
	w.mu.Unlock()
}

func (w *worker) progressed() {
	w.watch.Progress()
	w.moved = spin.Now()
}

// post gives the next queued task's next batch to UCX. A write ends with a flush.
func (w *worker) post(batch int) {
	w.turn = (w.turn + 1) % len(w.queue)
	t := w.queue[w.turn]
	var segs []xfer.Segment
	if t.err = cmp.Or(t.err, t.owner.Aborted()); t.err == nil {
		segs, _ = t.cursor.Next(w.segs[:], batchBytes)
	}
	for i, s := range segs {
		w.ops[i] = ucp.Op{Local: s.Local, Remote: s.Remote, Len: s.Len, Mem: t.mems[s.L], Key: t.keys[s.R]}
	}
	if t.posted = t.err != nil || t.cursor.Left() == 0; t.posted {
		w.queue = slices.Delete(w.queue, w.turn, w.turn+1)
	}
	t.dirty = t.dirty || t.write && len(segs) > 0
	w.ucp.Post(batch, w.ops[:len(segs)], t.write, t.gpu != nil, t.posted && t.dirty)
	w.batches[batch] = t
	t.running++
	w.busy++
}

// step does what there is to do now, and returns the tasks that have ended. With
// arm set, it leaves the worker parked if there was nothing.
func (w *worker) step(arm bool) (active bool, ended *task, err error) {
	// Verbs raise no event for a completion that came before the arming, so the look comes after.
	armed := arm && w.ucp.Arm()
	active = w.ucp.Progress()
	for i := 0; i < len(w.batches) && (w.busy > 0 || len(w.queue) > 0); i++ {
		if t := w.batches[i]; t != nil {
			done, batchErr := w.ucp.Ended(i)
			if !done {
				continue
			} else if batchErr != nil {
				return true, ended, batchErr
			}
			active, w.batches[i] = true, nil
			w.busy--
			w.progressed()
			if t.running--; t.running == 0 && t.posted {
				t.next, ended = ended, t
			}
		}
		if len(w.queue) > 0 {
			w.post(i)
			active = true
		}
	}
	w.parked = armed && !active
	return active, ended, w.ucp.Failure()
}

func isAborted(t *task) bool { return t != nil && t.owner.Aborted() != nil }

// advance is step with its locking and its consequences.
func (w *worker) advance(arm bool) (active, parked, failed bool) {
	var ended *task
	var err error
	w.mu.Lock()
	switch {
	case w.err != nil:
	case w.gpu == nil:
		active, ended, err = w.step(arm)
	default:
		active, ended, err = w.stepOnGPU(arm)
	}
	parked, failed = w.parked, w.err != nil || err != nil
	w.mu.Unlock()
	finish(ended)
	if err != nil {
		w.fail(err)
	}
	return active, parked, failed
}

func (w *worker) stepOnGPU(arm bool) (active bool, ended *task, err error) {
	ctxErr := w.gpu.Driver.Within(w.gpu.Ordinal, func() { active, ended, err = w.step(arm) })
	return active, ended, cmp.Or(ctxErr, err)
}

func finish(t *task) {
	for t != nil {
		next := t.next // Finish may reuse t
		t.owner.Finish(t.err)
		t = next
	}
}

// run advances the worker until it fails. Working inside the read means that the
// runtime cannot miss an event that comes after the worker is armed.
func (w *worker) run() {
	defer close(w.done)
	raw, _ := w.ucp.Events.SyscallConn() // fails only for a nil file
	busy := func() bool {
		active, _, _ := w.advance(false)
		return active
	}
	var lookout spin.Lookout
	if err := raw.Read(func(uintptr) (failed bool) {
		lookout.Woken()
		for parked := false; !parked && !failed; {
			lookout.Relieve(spin.Patience)
			if !spin.Until(spin.Brief, busy) {
				_, parked, failed = w.advance(true)
			}
		}
		return failed
	}); err != nil {
		w.fail(err)
	}
}

// reap is called when jobs have been aborted. Each ends once its batches have,
// unless the endpoint is stuck: then only a forced close frees its memory.
func (w *worker) reap() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.reaping || !slices.ContainsFunc(w.batches[:], isAborted) && !slices.ContainsFunc(w.queue, isAborted) {
		return
	}
	left := abortAfter - (spin.Now() - w.moved)
	if left <= 0 {
		go w.fail(errors.New("UCX was making no progress when a request had to end"))
		return
	}
	w.reaping = true
	time.AfterFunc(left, func() {
		w.mu.Lock()
		w.reaping = false
		w.mu.Unlock()
		w.reap()
	})
}

func (w *worker) quiet(d time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if limit := w.conn.host.Timeout; w.busy > 0 && d >= limit {
		go w.fail(xfer.Errorf(xfer.ErrTimeout, "UCX made no progress for %v", limit))
	}
}

// fail closes the endpoint by force and ends every task.
//
// Puts that it cuts off may still be on their way into the peer's memory. Taking
// the link down makes the peer close its worker before it believes that we have let go.
func (w *worker) fail(cause error) { w.stop(cause, true) }

func (w *worker) stop(cause error, breakLink bool) {
	w.mu.Lock()
	if w.err != nil {
		w.mu.Unlock()
		return
	}
	w.err = cause
	w.ucp.Signal()
	w.ucp.Abort()
	if breakLink && w.proven {
		w.conn.peer.Control.Break(cause)
	}
	var ended *task
	for _, t := range slices.Concat(w.queue, w.batches[:]) {
		if t == nil || t.running < 0 {
			continue
		}
		if t.running, t.err = -1, cause; w.proven {
			t.err = xfer.Errorf(xfer.ErrPeerDown, "%w", cause)
		}
		if t.dirty {
			t.err = xfer.Errorf(t.err, "%w", xfer.ErrUnconfirmed)
		}
		t.next, ended = ended, t
	}
	w.queue, w.batches, w.busy = nil, [ucp.Batches]*task{}, 0
	w.mu.Unlock()
	finish(ended)
}
