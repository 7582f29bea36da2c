package relay

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

const (
	// idleLanes is how long lanes stay open without work.
	idleLanes = 30 * time.Second
	// grace is how long an aborted write waits for the owner to confirm the chunks in flight.
	grace = 200 * time.Millisecond
	// retryAfter spaces attempts to open lanes, so that requests take the next route meanwhile.
	retryAfter = time.Second
)

// Opener connects one lane.
type Opener func(ctx context.Context, shape Shape) (*link.Conn, Carrier, error)

// Group is the initiator's end of a set of like lanes. They open on demand, and
// take chunks from the queued transfers in turn.
type Group struct {
	host  *backend.Host
	peer  *backend.Peer
	shape Shape
	open  Opener

	ready   atomic.Bool // all the lanes that could be opened are open
	running sync.WaitGroup

	mu       sync.Mutex
	lanes    []*lane
	queue    []*transfer // those with chunks to hand out
	turn     int
	active   map[*transfer]struct{}
	opening  chan struct{} // closed when the attempt under way ends
	failure  error
	failedAt time.Duration
}

// transfer is a job's progress. The group's lock guards it.
type transfer struct {
	job *backend.Job
	// touch is entered to use the job, its plan or local memory.
	touch     gate.Gate
	op        xfer.Op
	forGPU    bool
	cursor    xfer.Cursor
	left      uint64
	chunk     uint64
	inFlight  int // chunks handed out and not yet settled
	started   bool
	err       error
	unsure    bool // a write may have reached the owner without its answer reaching us
	reaped    bool
	abandoned bool // it has ended with chunks in flight
}

// NewGroup makes a group with no lanes open.
func NewGroup(host *backend.Host, peer *backend.Peer, shape Shape, open Opener) *Group {
	return &Group{host: host, peer: peer, shape: shape, open: open}
}

// Check implements part of backend.Route.
func (g *Group) Check() error {
	if g.ready.Load() {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.failure != nil && spin.Now()-g.failedAt < retryAfter {
		return g.failure
	}
	return backend.ErrUnprepared
}

// Prepare opens the lanes that are missing. One is enough for success.
func (g *Group) Prepare(ctx context.Context) error {
	g.mu.Lock()
	if g.opening == nil && !g.ready.Load() {
		g.opening = make(chan struct{})
		missing := g.shape.Lanes - len(g.lanes)
		g.running.Go(func() { g.openLanes(missing) })
	}
	opening := g.opening
	g.mu.Unlock()
	if opening == nil {
		return nil
	}
	select {
	case <-opening:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.failure
}

func (g *Group) openLanes(n int) {
	ctx, cancel := context.WithTimeoutCause(g.peer.Context, g.host.Timeout,
		xfer.Errorf(xfer.ErrTimeout, "no data connection after %v", g.host.Timeout))
	defer cancel()
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() {
			conn, carrier, err := g.open(ctx, g.shape)
			if errs[i] = err; err == nil {
				g.addLane(conn, carrier)
			}
		})
	}
	wg.Wait()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.failure = nil; len(g.lanes) == 0 {
		g.failure = cmp.Or(cmp.Or(errs...), xfer.Errorf(xfer.ErrPeerDown, "it closed the data connection at once"))
		g.failedAt = spin.Now()
	}
	g.ready.Store(len(g.lanes) > 0)
	close(g.opening)
	g.opening = nil
}

// Start implements part of backend.Route.
func (g *Group) Start(job *backend.Job) {
	t, _ := job.Scratch.(*transfer)
	if t == nil {
		t = new(transfer)
		job.Scratch = t
	}
	plan := job.Plan
	g.mu.Lock()
	if len(g.lanes) == 0 {
		g.mu.Unlock()
		job.Finish(backend.ErrRouteLost)
		return
	}
	t.job, t.op, t.forGPU = job, plan.Op, plan.LocalKind == memreg.VRAM
	t.cursor, t.left = xfer.NewCursor(plan.Segments), plan.Bytes
	// Cut a modest request finely enough to use every lane.
	t.chunk = min(g.shape.Chunk, max(g.shape.Chunk/4, expressChunk, (plan.Bytes/uint64(len(g.lanes))+4095)&^4095))
	if g.shape.Cut != nil {
		t.chunk = min(t.chunk, g.shape.Cut(plan))
	}
	t.started, t.err, t.unsure, t.reaped = false, nil, false, false
	if g.active == nil {
		g.active = map[*transfer]struct{}{}
	}
	g.active[t] = struct{}{}
	g.queue = append(g.queue, t)

	// An idle socket takes a small chunk without blocking, which saves a hand-off. Packing VRAM would wait for the GPU.
	small := plan.Bytes <= smallPayload && len(plan.Segments) <= 64 && (!t.forGPU || t.op == xfer.Read)
	if l := g.lanes[0]; small && len(g.queue) == 1 && l.idle() {
		job.ExpectSoon(g.shape.Spin)
		l.sendNext()
		return
	}
	job.ExpectSoonIfShort()
	for _, l := range g.lanes {
		l.rouse()
	}
	g.mu.Unlock()
}

// next returns the transfer whose turn it is, if l should take its next chunk.
func (g *Group) next(l *lane) *transfer {
	if len(g.queue) == 0 {
		return nil
	}
	g.turn %= len(g.queue)
	t := g.queue[g.turn]
	if len(g.queue) == 1 && !l.idle() {
		// Leave the last chunks to idle lanes, which are on their way.
		var idle uint64
		for _, other := range g.lanes {
			if other.idle() {
				idle++
			}
		}
		if t.left <= idle*t.chunk {
			return nil
		}
	}
	return t
}

// stop hands out no more of t.
func (g *Group) stop(t *transfer, err error) {
	t.err = cmp.Or(t.err, err)
	if i := slices.Index(g.queue, t); i >= 0 {
		g.queue = slices.Delete(g.queue, i, i+1)
	}
	t.left = 0
}

// outcome is a job to finish once the lock is released.
type outcome struct {
	job *backend.Job
	err error
}

func (o outcome) finish() {
	if o.job != nil {
		o.job.Finish(o.err)
	}
}

// conclude ends t if nothing of it is left to send or to hear of.
func (g *Group) conclude(t *transfer) outcome {
	if t.left > 0 || t.inFlight > 0 || t.abandoned {
		return outcome{}
	}
	return g.end(t)
}

func (g *Group) end(t *transfer) outcome {
	delete(g.active, t)
	if t.unsure {
		return outcome{t.job, xfer.Errorf(t.err, "%w", xfer.ErrUnconfirmed)}
	}
	return outcome{t.job, t.err}
}

// settle records the end of one of t's chunks.
func (g *Group) settle(t *transfer, err error) outcome {
	if t.inFlight--; err != nil {
		g.stop(t, err)
	}
	return g.conclude(t)
}

// Reap implements part of backend.Route.
func (g *Group) Reap() {
	var outcomes []outcome
	g.mu.Lock()
	for t := range g.active {
		cause := t.job.Aborted()
		if cause == nil || t.reaped {
			continue
		}
		t.reaped = true
		g.stop(t, cause)
		if o := g.conclude(t); o.job != nil {
			outcomes = append(outcomes, o)
			continue
		}
		// From here on the transfer cannot be reused, so the timer cannot hit a later posting.
		t.job.Scratch = nil
		wait := grace
		if t.op == xfer.Read {
			wait = 0
		}
		time.AfterFunc(wait, func() { g.abandon(t) })
	}
	g.mu.Unlock()
	for _, o := range outcomes {
		o.finish()
	}
}

// abandon ends t without the answers to its chunks, once none is being packed or unpacked.
func (g *Group) abandon(t *transfer) {
	g.mu.Lock()
	if _, active := g.active[t]; !active {
		g.mu.Unlock()
		return
	}
	t.abandoned, t.unsure = true, t.op == xfer.Write
	o := g.end(t)
	g.mu.Unlock()
	t.touch.Shut()
	o.finish()
}

// Close waits for the lanes, which close when the peer's link goes down.
func (g *Group) Close() { g.running.Wait() }
