package gpu

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
)

// smallJob is the size up to which a job takes the queue for small copies.
const smallJob = 256 << 10

// Start begins a job, all of whose Needs have a Reach.
func (e *Engine) Start(job *backend.Job) {
	plan := job.Plan
	side := vramSide(plan)
	first := e.Executor(plan, side[0])
	if slices.ContainsFunc(side[1:], func(r *backend.Region) bool { return e.Executor(plan, r) != first }) {
		e.split(job)
	} else {
		e.Opened(first).start(job)
	}
	e.rouse()
}

func (d *Device) start(job *backend.Job) {
	q := &d.queues[0]
	if job.Plan.Bytes > smallJob {
		q = &d.queues[1+job.Plan.Op]
	}
	q.submit(job)
}

// Cancel implements part of backend.Route. What a GPU has been given still runs to its end.
func (e *Engine) Cancel(job *backend.Job) {
	e.splitsMu.Lock()
	s, cause := e.splits[job], job.Aborted()
	e.splitsMu.Unlock()
	if s == nil {
		e.each(func(q *queue) { q.cancel(job) })
	} else if cause != nil {
		for _, part := range s.parts {
			part.Abort(cause)
			e.Cancel(part)
		}
	}
}

// Order makes a stream's later work wait for a job, if a GPU has been given all of it. It reports whether it has.
func (e *Engine) Order(job *backend.Job, streams []cuda.Stream) (ordered bool, err error) {
	e.each(func(q *queue) {
		q.Lock()
		issued := q.Issued(job)
		q.Unlock()
		if issued {
			ordered, err = true, q.order(streams)
		}
	})
	return ordered, err
}

func (q *queue) order(streams []cuda.Stream) error {
	driver := q.device.Driver
	event, err := driver.Record(q.stream)
	if err != nil {
		return err
	}
	for _, s := range streams {
		err = cmp.Or(err, driver.Follow(s, event))
	}
	return cmp.Or(err, driver.DestroyEvent(event))
}

// split is a job whose memory is on several GPUs, as one part for each.
type split struct {
	engine *Engine
	whole  *backend.Job
	parts  map[int]*backend.Job // by ordinal

	mu    sync.Mutex
	ended int
	err   error
}

func (e *Engine) split(job *backend.Job) {
	plan, s := job.Plan, &split{engine: e, whole: job, parts: map[int]*backend.Job{}}
	side := vramSide(plan)
	partOf := make([]*backend.Plan, len(side))
	for _, seg := range plan.Segments {
		i := seg.R
		if plan.LocalKind == memreg.VRAM {
			i = seg.L
		}
		if partOf[i] == nil {
			ordinal := e.Executor(plan, side[i])
			if s.parts[ordinal] == nil {
				part := *plan
				part.Segments, part.Bytes = nil, 0
				s.parts[ordinal] = &backend.Job{Plan: &part, Owner: s}
			}
			partOf[i] = s.parts[ordinal].Plan
		}
		partOf[i].Segments, partOf[i].Bytes = append(partOf[i].Segments, seg), partOf[i].Bytes+seg.Len
	}
	e.splitsMu.Lock()
	if e.splits == nil {
		e.splits = map[*backend.Job]*split{}
	}
	e.splits[job] = s
	e.splitsMu.Unlock()
	for ordinal, part := range s.parts {
		e.Opened(ordinal).start(part)
	}
}

func (s *split) JobEnded(err error) {
	s.mu.Lock()
	s.ended, s.err = s.ended+1, cmp.Or(s.err, err)
	last := s.ended == len(s.parts)
	s.mu.Unlock()
	if last {
		s.engine.splitsMu.Lock()
		delete(s.engine.splits, s.whole)
		s.engine.splitsMu.Unlock()
		s.whole.Finish(s.err)
	}
}

// Spin is how long a waiter polls for a GPU copy before it parks. Parking adds
// about 100 µs, which no longer matters beyond this.
const Spin = 4 * time.Millisecond

// Run is Start and a wait.
func (e *Engine) Run(call *sched.Call, plan *backend.Plan) error {
	e.Start(call.Job(plan))
	spin.Until(Spin, func() bool {
		e.Poll()
		return call.Ended()
	})
	return call.Wait()
}
