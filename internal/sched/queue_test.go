package sched

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/xfer"
)

// tracked is a job, and what has happened to it.
type tracked struct {
	backend.Job
	outcomes []error
	issued   uint64
	inFlight int
	cause    error // the first reason that the queue was given to stop it
	cutShort bool  // it may end with chunks in flight
}

func (j *tracked) JobEnded(err error) { j.outcomes = append(j.outcomes, err) }

func newJob(lengths ...uint64) *tracked {
	j := new(tracked)
	j.Plan, j.Owner = new(backend.Plan), j
	for _, n := range lengths {
		j.Plan.Segments = append(j.Plan.Segments, backend.Segment{Local: j.Plan.Bytes, Len: n})
		j.Plan.Bytes += n
	}
	return j
}

func issue(q *Queue[int], limit uint64) (task *Task[int], size uint64) {
	if task = q.Next(); task != nil {
		_, size = task.Next(make([]backend.Segment, 2), limit)
		q.Issue(task)
	}
	return task, size
}

func TestJobsTakeTurns(t *testing.T) {
	var q Queue[int]
	jobs := []*tracked{newJob(40), newJob(10), newJob(5, 15)}
	q.Lock()
	for i, j := range jobs {
		q.Add(&j.Job).State = i
	}
	var order []int
	for task, _ := issue(&q, 10); task != nil; task, _ = issue(&q, 10) {
		order = append(order, task.State)
		q.Settle(task, nil)
	}
	assert.Equal(t, []int{0, 1, 2, 0, 2, 0, 0}, order)
	assert.Empty(t, jobs[1].outcomes, "nothing finishes under the lock")
	q.Unlock()
	for _, j := range jobs {
		assert.Equal(t, []error{nil}, j.outcomes)
	}
}

func TestEachJobEndsOnce(t *testing.T) {
	errChunk, errMover := errors.New("a chunk failed"), errors.New("the mover failed")
	for seed := range uint64(200) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var q Queue[int]
		var jobs []*tracked
		var chunks []*Task[int]
		step := func(action int) {
			q.Lock()
			switch {
			case action < 15:
				j := newJob(1+rng.Uint64N(30), 1+rng.Uint64N(30), 1)
				task := q.Add(&j.Job)
				task.State, task.NeedsFlush, jobs = len(jobs), rng.IntN(3) == 0, append(jobs, j)
			case action < 50:
				if task, size := issue(&q, 16); task != nil {
					j := jobs[task.State]
					require.True(t, size == 0 || j.cause == nil, "seed %d: bytes of a stopped job", seed)
					j.issued, j.inFlight, chunks = j.issued+size, j.inFlight+1, append(chunks, task)
				}
			case action < 90 && len(chunks) > 0:
				i := rng.IntN(len(chunks))
				task, j := chunks[i], jobs[chunks[i].State]
				var err error
				if j.inFlight--; action < 53 && q.Has(task) {
					err, j.cause = errChunk, cmp.Or(j.cause, errChunk)
				}
				chunks = slices.Delete(chunks, i, i+1)
				q.Settle(task, err)
			case action >= 90 && action < 99 && len(jobs) > 0:
				j := jobs[max(0, len(jobs)-1-rng.IntN(4))]
				if j.Aborted() == nil {
					require.Nil(t, q.Cancel(&j.Job), "seed %d: it has not been aborted", seed)
				}
				if j.Abort(xfer.ErrCanceled); j.outcomes == nil {
					j.cause = cmp.Or(j.cause, xfer.ErrCanceled)
				}
				if task := q.Cancel(&j.Job); task != nil && action < 94 {
					require.True(t, q.Abandon(task))
					require.False(t, q.Abandon(task))
					j.cutShort = true
					j.Finish(task.Outcome())
				}
			case action == 99:
				for _, j := range jobs {
					if j.outcomes == nil {
						j.cause, j.cutShort = errMover, true
					}
				}
				q.FailAll(errMover)
			}
			q.Unlock()
			for _, j := range jobs {
				if j.outcomes != nil && j.inFlight > 0 && !j.cutShort {
					t.Fatalf("seed %d: a job ended with a chunk in flight", seed)
				}
			}
		}
		for range 300 {
			step(rng.IntN(100))
		}
		for q.Waiting() > 0 || len(chunks) > 0 {
			step(20)
			step(60)
		}
		require.Zero(t, q.Len(), "seed %d", seed)
		for _, j := range jobs {
			require.Equal(t, []error{j.cause}, j.outcomes, "seed %d", seed)
			require.True(t, j.cause != nil || j.issued == j.Plan.Bytes, "seed %d", seed)
		}
	}
}

func TestAStoppedTaskGetsATurnToFlush(t *testing.T) {
	var q Queue[int]
	j := newJob(100)
	q.Lock()
	task := q.Add(&j.Job)
	task.NeedsFlush, task.Unconfirmed = true, true
	issue(&q, 10)
	q.Settle(task, nil)
	j.Abort(xfer.ErrCanceled) // Next finds that without a Cancel
	last, size := issue(&q, 10)
	require.Same(t, task, last)
	assert.Zero(t, size)
	assert.Nil(t, q.Next(), "it gets only one")
	assert.True(t, q.Has(task))
	q.Settle(task, nil)
	q.Unlock()
	require.Len(t, j.outcomes, 1)
	assert.ErrorIs(t, j.outcomes[0], xfer.ErrCanceled)
	assert.ErrorIs(t, j.outcomes[0], xfer.ErrUnconfirmed)
}

func TestOnlyProgressCountsAsMovement(t *testing.T) {
	var s Stall
	expect := func(quiet time.Duration, moved bool) {
		t.Helper()
		q, m := s.Tick(backend.Heartbeat{Interval: time.Second})
		assert.Equal(t, []any{quiet, moved}, []any{q, m})
	}
	expect(time.Second, false)
	s.Progress()
	expect(0, true)
	expect(2*time.Second, false)
	s.Restart()
	expect(0, false)
}
