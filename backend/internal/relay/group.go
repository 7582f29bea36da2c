package relay

import (
	"cmp"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/sched"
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
	// stragglers is how long the first lane waits for the others, which may join later.
	stragglers = 250 * time.Millisecond
)

// Opener connects one lane.
type Opener func(ctx context.Context, shape Shape) (net.Conn, Carrier, error)

// Group is the initiator's end of a set of like lanes. They open on demand, and
// take chunks from the queued transfers in turn.
type Group struct {
	host  *resources.Host
	peer  *backend.Peer
	shape Shape
	open  Opener

	ready   atomic.Bool // no lane has closed since they were opened
	running sync.WaitGroup

	// The queue's lock guards the rest.
	queue    sched.Queue[transfer]
	lanes    []*lane
	opening  chan struct{} // closed when the attempt under way has given its answer
	opens    int           // lanes that are being opened
	failure  error
	failedAt time.Duration
}

type task = sched.Task[transfer]

// transfer is what a group keeps for a job.
type transfer struct {
	// touch is entered to use the job, its plan or local memory. It is closed when
	// the job ends with chunks in flight.
	touch    gate.Gate
	op       xfer.Op
	forGPU   bool
	chunk    uint64
	started  bool
	canceled bool
}

// NewGroup makes a group with no lanes open.
func NewGroup(host *resources.Host, peer *backend.Peer, shape Shape, open Opener) *Group {
	return &Group{host: host, peer: peer, shape: shape, open: open}
}

// Check implements part of backend.Route.
func (g *Group) Check() error {
	if g.ready.Load() {
		return nil
	}
	g.queue.Lock()
	defer g.queue.Unlock()
	if g.failure != nil && spin.Now()-g.failedAt < retryAfter {
		return g.failure
	}
	return backend.ErrUnprepared
}

// Begin starts to open the lanes that are missing. Unless it returns nil, the channel closes when the attempt has ended.
func (g *Group) Begin() <-chan struct{} {
	g.queue.Lock()
	defer g.queue.Unlock()
	if g.opening == nil && !g.ready.Load() {
		g.opening = make(chan struct{})
		missing := max(0, g.shape.Lanes-len(g.lanes)-g.opens)
		g.opens += missing
		g.running.Go(func() { g.openLanes(missing) })
	}
	return g.opening
}

// Prepare opens the lanes that are missing. One is enough for success.
func (g *Group) Prepare(ctx context.Context) error {
	opening := g.Begin()
	if opening == nil {
		return nil
	}
	select {
	case <-opening:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	g.queue.Lock()
	defer g.queue.Unlock()
	return g.failure
}

// openLanes ends the attempt when all n have opened or failed, or soon after the first has opened.
func (g *Group) openLanes(n int) {
	errs := make(chan error, n)
	for range n {
		g.running.Go(func() { errs <- g.openLane() })
	}
	var failure error
	var enough <-chan time.Time
	for ; n > 0; n-- {
		select {
		case err := <-errs:
			if failure = cmp.Or(failure, err); err == nil && enough == nil {
				enough = time.After(stragglers)
			}
		case <-enough:
			n = 0
		}
	}
	g.queue.Lock()
	defer g.queue.Unlock()
	if g.failure = nil; len(g.lanes) == 0 {
		g.failure = cmp.Or(failure, xfer.Errorf(xfer.ErrPeerDown, "it closed the data connection at once"))
		g.failedAt = spin.Now()
	}
	g.ready.Store(len(g.lanes) > 0)
	close(g.opening)
	g.opening = nil
}

func (g *Group) openLane() error {
	ctx, cancel := context.WithTimeoutCause(g.peer.Context, g.host.Timeout,
		xfer.Errorf(xfer.ErrTimeout, "no data connection after %v", g.host.Timeout))
	defer cancel()
	conn, carrier, err := g.open(ctx, g.shape)
	if err == nil {
		g.addLane(conn, carrier)
	}
	g.queue.Lock()
	defer g.queue.Unlock()
	g.opens--
	return err
}

// Start implements part of backend.Route.
func (g *Group) Start(job *backend.Job) {
	plan := job.Plan
	g.queue.Lock()
	if len(g.lanes) == 0 {
		g.queue.Unlock()
		job.Finish(backend.ErrRouteLost)
		return
	}
	t := &g.queue.Add(job).State
	t.op, t.forGPU, t.started = plan.Op, plan.LocalKind == memreg.VRAM, false
	// Cut a modest request finely enough to use every lane.
	t.chunk = min(g.shape.Chunk, max(g.shape.Chunk/4, expressChunk, (plan.Bytes/uint64(len(g.lanes))+4095)&^4095))
	if g.shape.Cut != nil {
		t.chunk = min(t.chunk, g.shape.Cut(plan))
	}

	// An idle socket takes a small chunk without blocking, which saves a hand-off. Packing VRAM would wait for the GPU.
	small := plan.Bytes <= smallPayload && len(plan.Segments) <= 64 && (!t.forGPU || t.op == xfer.Read)
	if l := g.lanes[0]; small && g.queue.Waiting() == 1 && l.idle() {
		job.ExpectSoon(g.shape.Spin)
		l.sendNext()
		return
	}
	job.ExpectSoonIfShort()
	for _, l := range g.lanes {
		l.rouse()
	}
	g.queue.Unlock()
}

// next returns the task whose turn it is, if l should take its next chunk.
func (g *Group) next(l *lane) *task {
	t := g.queue.Next()
	if g.queue.Waiting() == 1 && !l.idle() {
		// Leave the last chunks to idle lanes, which are on their way.
		var idle uint64
		for _, other := range g.lanes {
			if other.idle() {
				idle++
			}
		}
		if t.Left <= idle*t.State.chunk {
			return nil
		}
	}
	return t
}

// Cancel implements part of backend.Route.
func (g *Group) Cancel(job *backend.Job) {
	g.queue.Lock()
	defer g.queue.Unlock()
	t := g.queue.Cancel(job)
	if t == nil || t.State.canceled {
		return
	}
	t.State.canceled = true
	wait := grace
	if t.State.op == xfer.Read {
		wait = 0
	}
	time.AfterFunc(wait, func() { g.abandon(t) })
}

// abandon ends t without the answers to its chunks, once none is being packed or unpacked.
func (g *Group) abandon(t *task) {
	g.queue.Lock()
	if !g.queue.Abandon(t) {
		g.queue.Unlock()
		return
	}
	t.Unconfirmed = t.State.op == xfer.Write
	outcome := t.Outcome()
	g.queue.Unlock()
	t.State.touch.Shut()
	t.Job.Finish(outcome)
}

// Close waits for the lanes, which close when the peer's link goes down.
func (g *Group) Close() { g.running.Wait() }
