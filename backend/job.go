package backend

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/internal/spin"
)

// ErrRouteLost finishes a job whose route stopped working after its Check, with
// nothing in flight. The agent then selects again.
var ErrRouteLost = errors.New("the route was lost")

// Stamp is a reading of the clock of the agent that owns a job's remote memory.
type Stamp int64

// Job is one run of a plan on one route. The plan's regions stay registered until Finish.
type Job struct {
	Plan *Plan
	// Posted is no later than the moment of posting. If the owner takes part in the
	// copy, it travels with every chunk, for the owner's Guard.
	Posted Stamp
	// Owner is told when the job ends.
	Owner interface{ JobEnded(error) }

	aborted atomic.Pointer[error]
	spin    atomic.Int64
}

// Reset readies the job for another run. It is for the job's owner.
func (j *Job) Reset() {
	if j.aborted.Load() != nil {
		j.aborted.Store(nil)
	}
	if j.spin.Load() != 0 {
		j.spin.Store(0)
	}
}

// Finish is called once for each Start, with no lock held, when the route no
// longer touches local memory. Nil means that every byte has landed. The job
// may be posted again before Finish returns.
func (j *Job) Finish(err error) { j.Owner.JobEnded(err) }

// Abort asks the route to stop early. It is for the job's owner, and the first cause stands.
func (j *Job) Abort(cause error) { j.aborted.CompareAndSwap(nil, &cause) }

// Aborted returns the cause given to Abort, or nil.
func (j *Job) Aborted() error {
	if cause := j.aborted.Load(); cause != nil {
		return *cause
	}
	return nil
}

// ExpectSoon tells a waiter that it is worth spinning for up to d, because the
// job ends without the help of the waiter's core.
func (j *Job) ExpectSoon(d time.Duration) { j.spin.Store(int64(d)) }

// ExpectSoonIfShort is ExpectSoon for a job that needs other cores. Parking would
// add a good part to the time of a short one.
func (j *Job) ExpectSoonIfShort() {
	if j.Plan.Bytes <= 8<<20 {
		j.ExpectSoon(spin.Spare(500 * time.Microsecond))
	}
}

// Spin is the value given to ExpectSoon.
func (j *Job) Spin() time.Duration { return time.Duration(j.spin.Load()) }
