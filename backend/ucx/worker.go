//go:build cgo

package ucx

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/sched"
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

	stall   sched.Stall
	unwatch func()
	unhook  func() bool
	done    chan struct{}

	// The queue's lock guards the rest.
	queue    sched.Queue[transfer]
	ucp      *ucp.Worker
	batches  [ucp.Batches]*task
	busy     int // batches in flight
	moved    time.Duration
	parked   bool
	canceled []*task     // that wait for their batches
	gpu      *gpu.Device // once VRAM has been posted, UCX may need its context
	err      error
	segs     [batchOps]backend.Segment
	ops      [batchOps]ucp.Op
}

type task = sched.Task[transfer]

// transfer is what a worker keeps for a job.
type transfer struct {
	gpu  *gpu.Device // if the local memory is VRAM
	mems []ucp.Mem   // by local region
	keys []ucp.Key   // by remote region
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
	w.unwatch = c.peer.Control.Watch(w.tick)
	w.unhook = context.AfterFunc(c.peer.Context, func() { w.fail(context.Cause(c.peer.Context)) })
	go w.run()
	return w, nil
}

func (w *worker) close() {
	w.unhook()
	w.unwatch()
	w.stop(xfer.ErrClosed, false)
	<-w.done
	w.queue.Lock()
	defer w.queue.Unlock()
	w.ucp.Close()
}

// locked runs f unless the worker has failed.
func (w *worker) locked(f func() error) error {
	w.queue.Lock()
	defer w.queue.Unlock()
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
	w.queue.Lock()
	defer w.queue.Unlock()
	w.ucp.Destroy(key)
}

func (w *worker) rouse() {
	if w.parked {
		w.parked = false
		w.ucp.Signal()
	}
}

// submit queues a job, whose transfer fill completes. With inline set, its first batch is posted by the caller.
func (w *worker) submit(job *backend.Job, inline bool, fill func(*transfer)) {
	w.queue.Lock()
	defer w.queue.Unlock()
	t := w.queue.Add(job)
	if w.err != nil {
		w.queue.Stop(t, xfer.Errorf(xfer.ErrPeerDown, "%w", w.err))
		return
	}
	t.State = transfer{mems: t.State.mems[:0], keys: t.State.keys[:0]}
	fill(&t.State)
	if w.busy == 0 {
		w.progressed()
	}
	if w.gpu = cmp.Or(t.State.gpu, w.gpu); inline && w.gpu == nil && w.busy == 0 && w.queue.Waiting() == 1 {
		w.post(0)
	}
	w.rouse()
}

func (w *worker) progressed() {
	w.stall.Restart()
	w.moved = spin.Now()
}

// post gives UCX the next task's next batch, if there is one. A write ends with a flush, even if it is stopped.
func (w *worker) post(batch int) bool {
	t := w.queue.Next()
	if t == nil {
		return false
	}
	segs, _ := t.Next(w.segs[:], batchBytes)
	for i, s := range segs {
		w.ops[i] = ucp.Op{Local: s.Local, Remote: s.Remote, Len: s.Len, Mem: t.State.mems[s.L], Key: t.State.keys[s.R]}
	}
	write := t.Job.Plan.Op == xfer.Write
	t.NeedsFlush, t.Unconfirmed = write, write
	w.queue.Issue(t)
	w.ucp.Post(batch, w.ops[:len(segs)], write, t.State.gpu != nil, write && t.Left == 0)
	w.batches[batch] = t
	w.busy++
	return true
}

// step does what there is to do now. With arm set, it leaves the worker parked if there was nothing.
func (w *worker) step(arm bool) (active bool, err error) {
	// Verbs raise no event for a completion that came before the arming, so the look comes after.
	armed := arm && w.ucp.Arm()
	active = w.ucp.Progress()
	for i := 0; i < len(w.batches) && w.queue.Len() > 0; i++ {
		if t := w.batches[i]; t != nil {
			done, batchErr := w.ucp.Ended(i)
			if !done {
				continue
			} else if batchErr != nil {
				return true, batchErr
			}
			active, w.batches[i] = true, nil
			w.busy--
			w.progressed()
			if w.queue.Settle(t, nil); !w.queue.Has(t) {
				t.Unconfirmed = false // its flush has completed
			}
		}
		active = w.post(i) || active
	}
	w.parked = armed && !active
	return active, w.ucp.Failure()
}

// advance is step with its locking and its consequences.
func (w *worker) advance(arm bool) (active, parked, failed bool) {
	var err error
	w.queue.Lock()
	switch {
	case w.err != nil:
	case w.gpu == nil:
		active, err = w.step(arm)
	default:
		active, err = w.stepOnGPU(arm)
	}
	parked, failed = w.parked, w.err != nil || err != nil
	w.queue.Unlock()
	if err != nil {
		w.fail(err)
	}
	return active, parked, failed
}

func (w *worker) stepOnGPU(arm bool) (active bool, err error) {
	ctxErr := w.gpu.Driver.Within(w.gpu.Ordinal, func() { active, err = w.step(arm) })
	return active, cmp.Or(ctxErr, err)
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

// cancel ends an aborted job once its batches have, unless the endpoint is
// stuck: then only a forced close frees its memory.
func (w *worker) cancel(job *backend.Job) {
	w.queue.Lock()
	defer w.queue.Unlock()
	if t := w.queue.Cancel(job); t != nil {
		if w.canceled = append(w.canceled, t); len(w.canceled) == 1 {
			time.AfterFunc(abortAfter-(spin.Now()-w.moved), w.checkCanceled)
		}
	}
}

func (w *worker) checkCanceled() {
	w.queue.Lock()
	w.canceled = slices.DeleteFunc(w.canceled, func(t *task) bool { return !w.queue.Has(t) })
	waiting, left := len(w.canceled) > 0, abortAfter-(spin.Now()-w.moved)
	w.queue.Unlock()
	if waiting && left <= 0 {
		w.fail(errors.New("UCX was making no progress when a request had to end"))
	} else if waiting {
		time.AfterFunc(left, w.checkCanceled)
	}
}

// tick never reports that bytes have moved: a NIC serves them even if the peer's process is stopped.
func (w *worker) tick(beat backend.Heartbeat) bool {
	w.queue.Lock()
	defer w.queue.Unlock()
	if quiet, _ := w.stall.Tick(beat); w.busy > 0 && quiet >= w.conn.host.Timeout {
		go w.fail(xfer.Errorf(xfer.ErrTimeout, "UCX made no progress for %v", w.conn.host.Timeout))
	}
	return false
}

// fail closes the endpoint by force and ends every task.
//
// Puts that it cuts off may still be on their way into the peer's memory. Taking
// the link down makes the peer close its worker before it believes that we have let go.
func (w *worker) fail(cause error) { w.stop(cause, true) }

func (w *worker) stop(cause error, breakLink bool) {
	w.queue.Lock()
	defer w.queue.Unlock()
	if w.err != nil {
		return
	}
	w.err = cause
	w.ucp.Signal()
	w.ucp.Abort()
	if w.proven {
		if breakLink {
			w.conn.peer.Control.Break(cause)
		}
		cause = xfer.Errorf(xfer.ErrPeerDown, "%w", cause)
	}
	w.queue.FailAll(cause)
	w.batches, w.busy = [ucp.Batches]*task{}, 0
}
