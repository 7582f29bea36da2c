// Package request carries a checked transfer through its postings: admission at
// the peer, the choice of a route, the job, and the outcome.
//
// A request's lock is taken before its peer's and the region tables', and is
// released before a route is called, since the route may finish the job at once.
package request

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/option"
	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/internal/plan"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Engine is what the requests of one agent share.
type Engine struct {
	Registry *registry.Registry
	// Storage selects among the routes whose target has no link.
	Storage route.Selector
	GPUs    *gpu.Engine
	Strict  bool
}

// Request is safe for concurrent use, after Init. Its errors are *xfer.Errors.
type Request struct {
	engine *Engine
	peer   *peer.Peer
	op     xfer.Op
	size   size
	// stored means that the far end is storage. The peer is then the agent itself, and only gets the notification.
	stored bool
	dry    bool // it only chooses a route

	state atomic.Uint32 // an xfer.State; it changes under mu
	post  atomic.Int64  // how long the latest Post took

	firstPoll atomic.Int64 // when Status first found it in progress, or zero once it has found it ended
	polledEnd uint64       // the latest posting that Status has found ended; mu guards it

	mu      sync.Mutex
	plan    *plan.Plan // nil once released
	shared  bool       // a dry request has used the plan too
	opts    option.Settings
	notif   []byte // backs opts.Notif
	choice  route.Choice
	posting uint64 // counts posts
	ended   uint64 // the latest posting that has ended
	err     error  // and its outcome

	// These belong to the posting in progress, which is either preparing (cancel) or running (route).
	ticket  peer.Ticket
	job     backend.Job
	cancel  context.CancelCauseFunc
	route   backend.Route
	backend string // of the latest route that it ran on
	ready   readiness
	stopped error // why it must end; a fence alone may only interrupt it
	retries int
	timer   *time.Timer

	start, end time.Duration
	done       chan struct{} // made by Done
	wake       chan struct{} // for the first waiter
	waiting    bool
}

type size struct {
	bytes           uint64
	descs, segments int
}

var errReleased = xfer.Errorf(xfer.ErrInvalid, "the request has been released")

// Init makes r the request for a plan, which it owns from then on, even if it fails.
func (r *Request) Init(e *Engine, p *peer.Peer, checked *plan.Plan, opts []xfer.Option) (err error) {
	r.bind(e, p, checked)
	r.opts.Strict = e.Strict
	if !checked.Live() {
		if r.plan, err = r.rebound(); err != nil {
			return err
		}
	}
	if err = r.apply(opts); err == nil && p.InProcess() {
		err = checked.CheckDisjoint()
	}
	if err != nil {
		r.plan.Recycle()
	}
	return err
}

func (r *Request) bind(e *Engine, p *peer.Peer, checked *plan.Plan) {
	r.engine, r.peer, r.plan, r.op, r.stored = e, p, checked, checked.Op, !checked.RemoteKind.Valid()
	r.size = size{checked.Bytes, checked.Descs, len(checked.Segments)}
	r.job.Owner, r.ticket.Holder = r, r
}

// Remote returns the regions on the far side of requests for a kind of memory: the peer's or, for storage, our own.
func (e *Engine) Remote(p *peer.Peer, kind memreg.Kind) *region.Set {
	if !kind.Valid() && p.IsSelf() {
		return &e.Registry.Live
	}
	return &p.View.Live
}

// Check calls f with both sides' regions, which do not change meanwhile.
func (e *Engine) Check(p *peer.Peer, remoteKind memreg.Kind, f func(local, remote *region.Table) (*plan.Plan, error)) (*plan.Plan, error) {
	local, remote := &e.Registry.Live, e.Remote(p, remoteKind)
	local.RLock()
	defer local.RUnlock()
	if remote != local {
		remote.RLock()
		defer remote.RUnlock()
	}
	return f(&local.Table, &remote.Table)
}

// rebound returns the plan over the regions that are registered now.
func (r *Request) rebound() (*plan.Plan, error) {
	next, err := r.engine.Check(r.peer, r.plan.RemoteKind, r.plan.Rebind)
	if gone := r.peer.Err(); err != nil && errors.Is(gone, xfer.ErrPeerDown) {
		return nil, gone
	}
	return next, err
}

// NotifTooLong is the error for a notification past the limit, or nil.
func NotifTooLong(msg []byte) error {
	if len(msg) > xfer.MaxNotif {
		return xfer.Errorf(xfer.ErrLimit, "a notification of %d bytes; the most is %d", len(msg), xfer.MaxNotif)
	}
	return nil
}

func (r *Request) apply(opts []xfer.Option) error {
	if len(opts) == 0 {
		return nil
	}
	before := r.opts
	for _, opt := range opts {
		option.Option(opt).Apply(&r.opts)
	}
	err := NotifTooLong(r.opts.Notif)
	if err == nil && r.opts.Timeout < 0 {
		err = xfer.Errorf(xfer.ErrInvalid, "a timeout of %v", r.opts.Timeout)
	}
	if err != nil {
		r.opts = before
		return err
	}
	if r.opts.Notif != nil {
		if r.notif == nil {
			r.notif = []byte{}
		}
		r.notif = append(r.notif[:0], r.opts.Notif...)
		r.opts.Notif = r.notif
	}
	return nil
}

func (r *Request) wrap(err error) error {
	if err == nil {
		return nil
	}
	return &xfer.Error{Op: r.op.String(), Peer: r.peer.Card.Name, Backend: r.backend, Err: err}
}

// PeerName is that of the request's far end.
func (r *Request) PeerName() string { return r.peer.Card.Name }

func (r *Request) active() bool { return xfer.State(r.state.Load()) == xfer.InProgress }

// Status returns where the request stands and, if it has failed, why. It
// waits only when threads crowd each other with their polls: see pace.
func (r *Request) Status() (xfer.State, error) {
	if !r.poll() && !r.pace() {
		if r.job.Spin() == 0 { // the caller may be polling on a core that the copy needs
			spin.Yield()
		}
		return xfer.InProgress, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.active() {
		return xfer.InProgress, nil
	}
	r.noteEnd()
	return xfer.State(r.state.Load()), r.err
}

// poll spares a caller that is looking anyway the delay of the GPU's background poller.
func (r *Request) poll() (ended bool) {
	if r.active() {
		r.engine.GPUs.Poll()
	}
	return !r.active()
}

// Wait returns the outcome of the latest posting once it has ended, or ErrActive once ctx has.
func (r *Request) Wait(ctx context.Context) error {
	spin.Until(r.job.Spin(), func() bool { return r.poll() || ctx.Err() != nil })
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.posting == 0 {
		return r.wrap(xfer.ErrNotPosted)
	}
	if !r.await(ctx, r.posting) {
		return r.wrap(xfer.Errorf(xfer.ErrActive, "%w", ctx.Err()))
	}
	return r.err
}

// await parks until that posting has ended, or ctx has. It needs r.mu.
func (r *Request) await(ctx context.Context, posting uint64) bool {
	for r.ended < posting {
		if ctx.Err() != nil {
			return false
		}
		if r.wake == nil {
			r.wake = make(chan struct{}, 1)
		}
		// Only one waiter takes the channel that costs no allocation.
		wake, first := (<-chan struct{})(r.wake), !r.waiting
		if r.waiting = true; !first {
			wake = r.doneLocked()
		}
		r.mu.Unlock()
		select {
		case <-wake:
		case <-ctx.Done():
		}
		r.mu.Lock()
		r.waiting = r.waiting && !first
	}
	return true
}

var closedChan = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Done returns a channel that is closed when the latest posting ends or, before
// the first, when that one does.
func (r *Request) Done() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.doneLocked()
}

func (r *Request) doneLocked() <-chan struct{} {
	if r.posting > 0 && !r.active() {
		return closedChan
	}
	if r.done == nil {
		r.done = make(chan struct{})
	}
	return r.done
}

// Cancel stops the posting in progress, and waits for its end. The only error wraps ErrUnconfirmed.
func (r *Request) Cancel() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.cancelLocked()
}

func (r *Request) cancelLocked() error {
	if !r.active() {
		return nil
	}
	posting, serial := r.posting, r.ticket.Serial()
	r.mu.Unlock()
	r.Interrupt(serial, xfer.ErrCanceled)
	r.mu.Lock()
	if r.await(context.Background(), posting); errors.Is(r.err, xfer.ErrUnconfirmed) {
		return r.err
	}
	return nil
}

// Release is Cancel, after which the request cannot be posted again.
func (r *Request) Release() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.active() {
		err = r.cancelLocked()
	}
	if r.plan != nil && !r.shared {
		r.plan.Recycle()
	}
	r.plan, r.job.Plan = nil, nil
	return err
}

// Telemetry describes the latest posting, which must have ended.
func (r *Request) Telemetry() (xfer.Telemetry, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.active():
		return xfer.Telemetry{}, r.wrap(xfer.ErrActive)
	case r.posting == 0:
		return xfer.Telemetry{}, r.wrap(xfer.ErrNotPosted)
	}
	return xfer.Telemetry{
		Start: spin.Time(r.start), Post: min(time.Duration(r.post.Load()), r.end-r.start), Duration: r.end - r.start,
		Bytes: r.size.bytes, Descs: r.size.descs, Segments: r.size.segments,
	}, nil
}
