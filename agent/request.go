package agent

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

// Request is a checked transfer. It can be posted any number of times, one at a
// time. The garbage collector frees one that is not released.
type Request struct {
	peer *peer
	op   xfer.Op
	size size

	state atomic.Uint32 // an xfer.State; it changes under mu
	post  atomic.Int64  // how long the latest PostXferReq took

	mu      sync.Mutex
	job     backend.Job // its Plan is nil once released
	shared  bool        // something besides the job has used the plan
	opts    xfer.Options
	notif   []byte // backs opts.Notif
	choice  backend.Choice
	posting uint64 // counts posts
	ended   uint64 // the latest posting that has ended
	err     error  // and its outcome

	// These belong to the posting in progress.
	session  *session
	route    backend.Route           // once started
	cancel   context.CancelCauseFunc // while it waits or prepares
	timer    *time.Timer
	latches  []func()
	reroutes int

	start, end time.Duration
	done       chan struct{} // made by Done
	wake       chan struct{} // for the first waiter
	waiting    bool

	prev, next *Request // in peer.requests
}

type size struct {
	bytes           uint64
	descs, segments int
}

var errReleased = xfer.Errorf(xfer.ErrInvalid, "the request has been released")

func (r *Request) apply(opts []xfer.Option) error {
	if len(opts) == 0 {
		return nil
	}
	before := r.opts
	r.opts.Apply(opts)
	var err error
	if n := len(r.opts.Notif); n > xfer.MaxNotif {
		err = notifTooLong(n)
	} else if r.opts.Timeout < 0 {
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
	return &xfer.Error{Op: r.op.String(), Peer: r.peer.card.Name, Backend: r.backend(), Err: err}
}

// backend is that of the latest posting, if it got so far.
func (r *Request) backend() string {
	if r.route == nil {
		return ""
	}
	return r.choice.Backend
}

func (r *Request) active() bool { return xfer.State(r.state.Load()) == xfer.InProgress }

// check fails for a request that is not a's.
func (a *Agent) check(op string, r *Request) error {
	if r == nil || r.peer == nil || r.peer.agent != a {
		return wrap(op, "", xfer.Errorf(xfer.ErrInvalid, "the request is not one of this agent's"))
	}
	return nil
}

// GetXferStatus returns where a request stands and, if it has failed, why. It does not block.
func (a *Agent) GetXferStatus(r *Request) (xfer.State, error) {
	if err := a.check("get status", r); err != nil {
		return xfer.Failed, err
	}
	if r.poll(); r.active() {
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
	return xfer.State(r.state.Load()), r.err
}

// poll spares a caller that is looking anyway the delay of the GPU's background poller.
func (r *Request) poll() (ended bool) {
	if r.active() {
		r.peer.agent.host.GPUs.Poll()
	}
	return !r.active()
}

// Wait returns the outcome of the latest posting once it has ended.
//
// If ctx ends first, the error wraps ErrActive and the context's error. The
// transfer goes on, and its buffers are still in use: cancel or release it.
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

// CancelXferReq stops a request, and returns when it no longer touches local
// memory. The request fails with ErrCanceled, unless it had already ended. The
// only error wraps ErrUnconfirmed.
func (a *Agent) CancelXferReq(r *Request) error {
	if err := a.check("cancel", r); err != nil {
		return err
	}
	if !r.active() {
		return nil
	}
	abortAll([]*Request{r}, xfer.ErrCanceled, nil).wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if errors.Is(r.err, xfer.ErrUnconfirmed) {
		return r.err
	}
	return nil
}

// ReleaseXferReq cancels a request if it is in progress, and frees it. Its
// outcome, path and telemetry can still be read.
func (a *Agent) ReleaseXferReq(r *Request) error {
	if err := a.check("release", r); err != nil {
		return err
	}
	var err error
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.active() {
		r.mu.Unlock()
		err = a.CancelXferReq(r)
		r.mu.Lock()
	}
	if plan := r.job.Plan; plan != nil && !r.shared {
		plan.Recycle()
	}
	r.job.Plan = nil
	return err
}

// GetXferTelemetry describes a request's latest posting, which must have ended.
func (a *Agent) GetXferTelemetry(r *Request) (xfer.Telemetry, error) {
	if err := a.check("get telemetry", r); err != nil {
		return xfer.Telemetry{}, err
	}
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

// aborted is postings that have been told to stop.
type aborted []abortedPosting

type abortedPosting struct {
	request *Request
	posting uint64
}

// abortAll stops those of requests that are in progress and match. Match, which
// may be nil, runs under the request's lock.
func abortAll(requests []*Request, cause error, match func(*Request) bool) (all aborted) {
	routes := map[backend.Route]bool{}
	for _, r := range requests {
		r.mu.Lock()
		if r.active() && (match == nil || match(r)) {
			r.job.Abort(cause)
			if r.cancel != nil {
				r.cancel(cause)
			}
			if r.route != nil {
				routes[r.route] = true
			}
			all = append(all, abortedPosting{r, r.posting})
		}
		r.mu.Unlock()
	}
	for route := range routes {
		route.Reap()
	}
	return all
}

func (all aborted) wait() {
	for _, a := range all {
		a.request.mu.Lock()
		a.request.await(context.Background(), a.posting)
		a.request.mu.Unlock()
	}
}
