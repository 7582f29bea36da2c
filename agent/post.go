package agent

import (
	"context"
	"errors"
	"math"
	"runtime"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// PostXferReq starts a request. It waits for neither a connection nor the copy,
// though a very short copy is done before it returns. If it fails, no byte has
// moved; failures after that come from Wait or GetXferStatus.
func (a *Agent) PostXferReq(r *Request, opts ...xfer.Option) error {
	if err := a.check("post", r); err != nil {
		return err
	}
	now := spin.Now()
	r.mu.Lock()
	var err error
	switch {
	case r.active():
		err = xfer.ErrActive
	case r.job.Plan == nil:
		err = errReleased
	default:
		if err = r.begin(now, opts); err == nil {
			return r.launch()
		}
		r.conclude(err) // so that a Wait does not find the success of the posting before
	}
	defer r.mu.Unlock()
	return r.wrap(err)
}

// begin puts the request in progress: inside its regions' gates, and on its peer's list.
func (r *Request) begin(now time.Duration, opts []xfer.Option) error {
	r.posting++
	r.start, r.end, r.route, r.reroutes = now, now, nil, 0
	r.post.Store(math.MaxInt64)
	r.job.Reset()
	if err := r.apply(opts); err != nil {
		return err
	}
	if r.opts.Notif != nil && r.peer.box.Refusing() {
		return xfer.ErrBacklog
	}
	var err error
	if r.session, r.job.Epoch, err = r.peer.enlist(r); err != nil {
		return err
	}
	if err := enter(r.job.Plan); err != nil {
		r.detach(false)
		return err
	}
	r.state.Store(uint32(xfer.InProgress))
	if d := r.opts.Timeout; d > 0 {
		posting := r.posting
		r.timer = time.AfterFunc(d, func() {
			abortAll([]*Request{r}, xfer.Errorf(xfer.ErrTimeout, "the request's own limit of %v has passed", d),
				func(r *Request) bool { return r.posting == posting })
		})
	}
	return nil
}

func enter(plan *xfer.Plan) error {
	closed := memreg.EnterAll(plan.Local)
	if closed == nil {
		if closed = memreg.EnterAll(plan.Remote); closed == nil {
			return nil
		}
		memreg.LeaveAll(plan.Local)
	}
	return xfer.StaleRegion(closed)
}

func leave(plan *xfer.Plan) {
	memreg.LeaveAll(plan.Local)
	memreg.LeaveAll(plan.Remote)
}

// launch starts the job if its route is ready, and otherwise leaves that to a
// goroutine. It releases r.mu.
func (r *Request) launch() error {
	plan, s, began := r.job.Plan, r.session, r.start
	var ready readiness
	err := backend.ErrUnprepared
	switch {
	case r.opts.After.Kind != xfer.AfterNothing:
		if ready, err = watch(r.opts.After, plan); err == nil {
			err = backend.ErrUnprepared
		}
	case plan.Bytes == 0:
		err = nil
	case s != nil && s.leased(plan):
		if err = s.selector.Pick(plan, r.opts.Strict, &r.choice); err == nil {
			r.run()
			r.posted(began)
			return nil
		}
	}
	if errors.Is(err, backend.ErrUnprepared) || errors.Is(err, xfer.ErrNoRoute) { // prepare finds out if the peer has died
		r.proceedLater(ready)
		r.mu.Unlock()
		r.posted(began)
		return nil
	}
	defer r.mu.Unlock()
	r.finish(err)
	return r.err
}

func (r *Request) posted(began time.Duration) {
	if r.active() {
		r.post.Store(int64(spin.Now() - began))
	}
}

// run hands the job to the chosen route. It releases r.mu.
func (r *Request) run() {
	route := r.choice.Route
	r.route = route
	r.mu.Unlock()
	route.Start(&r.job)
	if r.job.Aborted() != nil { // the Reap for it may have come before the Start
		route.Reap()
	}
}

func (r *Request) proceedLater(ready readiness) {
	ctx, cancel := context.WithCancelCause(context.Background())
	r.cancel, r.route = cancel, nil
	go func() {
		var choice backend.Choice
		err := r.prepare(ctx, ready, &choice)
		r.mu.Lock()
		cancel(nil)
		r.cancel = nil
		r.choice.Set(&choice)
		if err == nil && r.job.Aborted() == nil && r.job.Plan.Bytes > 0 {
			r.run()
			return
		}
		defer r.mu.Unlock()
		r.finish(err)
	}()
}

// prepare does all that a post may not wait for.
func (r *Request) prepare(ctx context.Context, ready readiness, choice *backend.Choice) error {
	if err := ready.wait(ctx); err != nil || r.job.Plan.Bytes == 0 {
		return err
	}
	s := r.session
	if s == nil {
		var err error
		if s, err = r.peer.connect(ctx); err != nil {
			return err
		}
		r.mu.Lock()
		r.session = s
		r.mu.Unlock()
		// Both may have come too early to find this request.
		if err := s.down(); err != nil {
			return err
		}
		if epoch, _ := r.peer.epochs(); epoch > r.job.Epoch {
			return xfer.ErrFenced
		}
	}
	return s.prepare(ctx, r.job.Plan, r.opts.Strict, choice)
}

// jobOwner keeps JobEnded out of Request's methods.
type jobOwner Request

// maxReroutes ends a request whose routes keep vanishing.
const maxReroutes = 4

func (o *jobOwner) JobEnded(err error) {
	r := (*Request)(o)
	r.mu.Lock()
	wakes := r.waiting || r.done != nil
	switch {
	case err == nil || !errors.Is(err, backend.ErrRouteLost):
		r.finish(err)
	case r.reroutes < maxReroutes && r.job.Aborted() == nil:
		r.reroutes++
		r.proceedLater(readiness{})
	default:
		r.finish(xfer.Errorf(xfer.ErrPeerDown, "%w", err))
	}
	r.mu.Unlock()
	if wakes {
		runtime.Gosched() // our caller may spin next, and the waiter is queued behind it
	}
}

// finish ends a posting that begin started. It needs r.mu.
func (r *Request) finish(err error) {
	cause := r.job.Aborted()
	if cause == nil && err != nil && r.session != nil {
		cause = r.session.down() // it explains more than a lane's view of the same event
	}
	if cause != nil {
		if errors.Is(err, xfer.ErrUnconfirmed) {
			cause = xfer.Errorf(cause, "%w", xfer.ErrUnconfirmed)
		}
		err = cause
	}
	if err == nil && r.opts.Notif != nil && !r.peer.box.Put(r.opts.Notif) {
		r.peer.pursue()
	}
	if r.timer != nil {
		r.timer.Stop()
		r.timer = nil
	}
	leave(r.job.Plan)
	r.end = spin.Now()
	r.detach(err == nil)
	r.conclude(err)
}

func (r *Request) detach(succeeded bool) {
	r.peer.delist(r, succeeded)
	if r.session != nil {
		r.session.users.Leave()
		r.session = nil
	}
}

// conclude publishes the outcome.
func (r *Request) conclude(err error) {
	r.ended, r.err = r.posting, r.wrap(err)
	for _, release := range r.latches {
		release()
	}
	r.latches = nil
	if err == nil {
		r.state.Store(uint32(xfer.Done))
	} else {
		r.peer.agent.peers.ledger.keep(r.peer.card.Name, &Tally{Backend: r.backend(), Errors: map[string]uint64{xfer.KindOf(err): 1}})
		r.state.Store(uint32(xfer.Failed))
	}
	if r.done != nil {
		close(r.done)
		r.done = nil
	}
	if r.waiting {
		select {
		case r.wake <- struct{}{}:
		default:
		}
	}
}
