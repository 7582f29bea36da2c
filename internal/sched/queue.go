// Package sched is the queue of chunks that every mover of bytes uses: the CPU's
// workers, the GPU's streams, the lanes and UCX. It decides whose turn it is,
// when a job has ended, and what cancelling one means. Each operation takes constant time.
package sched

import (
	"cmp"
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/xfer"
)

// Queue hands out chunks of its jobs in turn, so that a short job never waits
// for a long one. T is what the mover keeps for each job. The zero value is ready.
//
// Every other method needs the lock, which the mover uses for its own state too.
// Unlock finishes the jobs that have ended under it, so a caller that may end
// one must hold no other lock.
type Queue[T any] struct {
	mu      sync.Mutex
	waiting list[T]
	tasks   map[*backend.Job]*Task[T] // all that have not ended
	ended   list[T]
	spare   []*Task[T]
}

// Task is a job's progress. It is waiting while it has chunks to hand out, and
// ends once it has none and all that were issued have been settled.
type Task[T any] struct {
	Job *backend.Job
	Cursor
	// State is left over from an earlier task, so that its slices can be reused.
	State T
	// Unconfirmed adds xfer.ErrUnconfirmed to a failure.
	Unconfirmed bool
	// NeedsFlush gives the task a last turn, with no bytes, if it is stopped.
	NeedsFlush bool

	err        error
	running    int
	phase      phase
	prev, next *Task[T]
}

type phase uint8

const (
	waiting  phase = iota // in Queue.waiting
	draining              // only issued chunks are left
	ended
)

// maxSpare bounds what an idle queue keeps after a burst.
const maxSpare = 256

// Lock takes the queue's lock.
func (q *Queue[T]) Lock() { q.mu.Lock() }

// TryLock is Lock, unless that would wait.
func (q *Queue[T]) TryLock() bool { return q.mu.TryLock() }

// Unlock releases the lock, and then finishes the jobs that have ended.
func (q *Queue[T]) Unlock() {
	type outcome struct {
		job *backend.Job
		err error
	}
	if q.ended.first == nil {
		q.mu.Unlock()
		return
	}
	outcomes := make([]outcome, 0, 16)
	for t := q.ended.first; t != nil; t = q.ended.first {
		q.ended.remove(t)
		outcomes = append(outcomes, outcome{t.Job, t.Outcome()})
		// A failed task may still be known to a timer or a chunk in flight.
		if t.err == nil && len(q.spare) < maxSpare {
			t.Job, t.Rest, q.spare = nil, nil, append(q.spare, t)
		}
	}
	q.mu.Unlock()
	for _, o := range outcomes {
		o.job.Finish(o.err)
	}
}

// Outcome is the error that the task's job ends with.
func (t *Task[T]) Outcome() error {
	if t.err != nil && t.Unconfirmed {
		return xfer.Errorf(t.err, "%w", xfer.ErrUnconfirmed)
	}
	return t.err
}

// Add queues a job behind the others.
func (q *Queue[T]) Add(job *backend.Job) (t *Task[T]) {
	if n := len(q.spare); n > 0 {
		t, q.spare = q.spare[n-1], q.spare[:n-1]
	} else {
		t = new(Task[T])
	}
	t.Job, t.Cursor = job, Cursor{Rest: job.Plan.Segments, Left: job.Plan.Bytes}
	t.phase, t.Unconfirmed, t.NeedsFlush = waiting, false, false
	if q.tasks == nil {
		q.tasks = map[*backend.Job]*Task[T]{}
	}
	q.tasks[job] = t
	q.waiting.push(t)
	return t
}

// Waiting is the number of tasks that have chunks to hand out.
func (q *Queue[T]) Waiting() int { return q.waiting.len }

// Len is the number of tasks that have not ended.
func (q *Queue[T]) Len() int { return len(q.tasks) }

// Issued reports whether a job is here, and has no more chunks to hand out.
func (q *Queue[T]) Issued(job *backend.Job) bool {
	t := q.tasks[job]
	return t != nil && t.phase == draining
}

// Next returns the task whose turn it is, or nil. The mover takes a chunk from
// its cursor, and calls Issue.
func (q *Queue[T]) Next() *Task[T] {
	for {
		t := q.waiting.first
		if t == nil || t.err != nil {
			return t
		}
		cause := t.Job.Aborted()
		if cause == nil {
			return t
		}
		q.Stop(t, cause)
	}
}

// Issue counts a chunk of t as in flight, and passes the turn on.
func (q *Queue[T]) Issue(t *Task[T]) {
	t.running++
	if q.waiting.remove(t); t.Left > 0 {
		q.waiting.push(t)
	} else {
		t.phase = draining
	}
}

// Settle records the end of one of t's chunks. An error stops the task.
func (q *Queue[T]) Settle(t *Task[T], err error) {
	if t.running--; err != nil {
		q.Stop(t, err)
	} else {
		q.endIfDrained(t)
	}
}

// Stop hands out no more of t's bytes. It fails with the first such error, once its chunks in flight have settled.
func (q *Queue[T]) Stop(t *Task[T], err error) {
	if t.phase == ended {
		return
	}
	t.err, t.Cursor = cmp.Or(t.err, err), Cursor{}
	if t.phase == waiting && !t.NeedsFlush {
		q.waiting.remove(t)
		t.phase = draining
	}
	q.endIfDrained(t)
}

func (q *Queue[T]) endIfDrained(t *Task[T]) {
	if t.phase == draining && t.running == 0 {
		q.Abandon(t)
		q.ended.push(t)
	}
}

// Cancel stops a job if it is here and has been aborted. It returns the task if
// that has yet to end, because chunks are in flight.
func (q *Queue[T]) Cancel(job *backend.Job) *Task[T] {
	t, cause := q.tasks[job], job.Aborted()
	if t == nil || cause == nil {
		return nil
	}
	if q.Stop(t, cause); t.phase == ended {
		return nil
	}
	return t
}

// Abandon ends a stopped task without waiting for its chunks, and leaves
// finishing its job to the caller. It reports false if the task had ended.
func (q *Queue[T]) Abandon(t *Task[T]) bool {
	if t.phase == ended {
		return false
	}
	if t.phase == waiting {
		q.waiting.remove(t)
	}
	t.phase = ended
	delete(q.tasks, t.Job)
	return true
}

// Has reports whether t has yet to end.
func (q *Queue[T]) Has(t *Task[T]) bool { return t.phase != ended }

// FailAll ends every task with err at once, for a mover whose chunks in flight will never settle.
func (q *Queue[T]) FailAll(err error) {
	for _, t := range q.tasks {
		t.err = err
		q.Abandon(t)
		q.ended.push(t)
	}
}

// list is linked through its tasks, each of which is in one list at most.
type list[T any] struct {
	first, last *Task[T]
	len         int
}

func (l *list[T]) push(t *Task[T]) {
	if t.prev = l.last; l.last == nil {
		l.first = t
	} else {
		l.last.next = t
	}
	l.last = t
	l.len++
}

func (l *list[T]) remove(t *Task[T]) {
	if t.prev == nil {
		l.first = t.next
	} else {
		t.prev.next = t.next
	}
	if t.next == nil {
		l.last = t.prev
	} else {
		t.next.prev = t.prev
	}
	t.prev, t.next = nil, nil
	l.len--
}
