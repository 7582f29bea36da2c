package sched

import "github.com/ferryxfer/ferry/backend"

// Call is a job that its starter waits for. It can be reused, and its zero value is ready.
type Call struct {
	job  backend.Job
	done outcomes
}

type outcomes chan error

func (o outcomes) JobEnded(err error) { o <- err }

// Job returns the job to start.
func (c *Call) Job(plan *backend.Plan) *backend.Job {
	if c.job.Plan = plan; c.done == nil {
		c.done = make(outcomes, 1)
		c.job.Owner = c.done
	}
	return &c.job
}

// Ended reports whether Wait would return at once.
func (c *Call) Ended() bool { return len(c.done) > 0 }

// Wait returns the job's outcome.
func (c *Call) Wait() error { return <-c.done }
