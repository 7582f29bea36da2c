package request

import (
	"cmp"
	"errors"
	"math"
	"runtime"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/option"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

// Post starts a posting. If it fails, no byte has moved.
func (r *Request) Post(opts []xfer.Option) error {
	now := spin.Now()
	r.mu.Lock()
	var err error
	switch {
	case r.active():
		err = xfer.ErrActive
	case r.plan == nil:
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

// begin puts the request in progress: admitted at its peer, and inside its regions' gates.
func (r *Request) begin(now time.Duration, opts []xfer.Option) error {
	r.posting++
	r.start, r.end, r.route, r.backend, r.stopped, r.retries = now, now, nil, "", nil, 0
	r.post.Store(math.MaxInt64)
	r.job.Reset()
	if err := r.apply(opts); err != nil {
		return err
	}
	if r.opts.Notif != nil && r.peer.Backlogged() {
		return xfer.ErrBacklog
	}
	if err := r.peer.Admit(&r.ticket, now, !r.stored); err != nil {
		return err
	}
	if r.plan.Enter() != nil {
		if err := r.enterRebound(); err != nil {
			r.peer.Leave(&r.ticket)
			return err
		}
	}
	r.state.Store(uint32(xfer.InProgress))
	if d := r.opts.Timeout; d > 0 {
		serial := r.ticket.Serial()
		r.timer = time.AfterFunc(d, func() {
			r.Interrupt(serial, xfer.Errorf(xfer.ErrTimeout, "the request's own limit of %v has passed", d))
		})
	}
	return nil
}

// enterRebound replaces a plan that has lost a region, and enters the new one. After an error the old one stays.
func (r *Request) enterRebound() error {
	for {
		next, err := r.rebound()
		if err != nil {
			return err
		} else if next.Enter() == nil {
			r.plan, r.shared = next, false
			return nil
		}
	}
}

// launch starts the job if its route is ready, and otherwise leaves that to a
// goroutine. It releases r.mu.
func (r *Request) launch() error {
	s, began := r.ticket.Session(), r.start
	err := backend.ErrUnprepared
	switch {
	case r.opts.After.Kind != option.AfterNothing:
		if r.ready, err = watch(r.opts.After, &r.plan.Plan); err == nil {
			err = backend.ErrUnprepared
		}
		if r.opts.After.Kind == option.AfterEvent { // the program may destroy it once this posting has ended
			r.opts.After = option.After{}
		}
	case r.plan.Bytes == 0:
		err = nil
	case r.stored:
		err = r.engine.Storage.Pick(&r.plan.Plan, r.opts.Strict, &r.choice)
	case s != nil:
		err = s.Pick(&r.plan.Plan, r.opts.Strict, &r.choice)
	}
	switch {
	case err == nil && r.moves():
		r.run()
	case errors.Is(err, backend.ErrUnprepared) || errors.Is(err, xfer.ErrNoRoute): // prepare finds out if the peer has died
		r.proceed(nil)
		r.mu.Unlock()
	default:
		defer r.mu.Unlock()
		r.finish(err)
		return r.err
	}
	if r.active() {
		r.post.Store(int64(spin.Now() - began))
	}
	return nil
}

func (r *Request) moves() bool { return r.plan.Bytes > 0 && !r.dry }

// run hands the job to the chosen route. It releases r.mu.
func (r *Request) run() {
	route := r.choice.Route
	r.route, r.backend, r.job.Plan, r.job.Posted = route, r.choice.Backend, &r.plan.Plan, r.ticket.Stamp()
	r.mu.Unlock()
	route.Start(&r.job)
	if r.job.Aborted() != nil { // the Cancel for it may have come before the Start
		route.Cancel(&r.job)
	}
}

// Interrupt implements peer.Holder.
func (r *Request) Interrupt(serial uint64, cause error) {
	r.mu.Lock()
	if r.ticket.Serial() != serial {
		r.mu.Unlock()
		return
	}
	if r.stopped == nil && !errors.Is(cause, xfer.ErrFenced) {
		r.stopped = cause
	}
	r.job.Abort(cause)
	if r.cancel != nil {
		r.cancel(cause)
	}
	route := r.route
	r.mu.Unlock()
	if route != nil {
		route.Cancel(&r.job)
	}
}

// JobEnded is called by the route.
func (r *Request) JobEnded(err error) {
	r.mu.Lock()
	wakes := r.waiting || r.done != nil
	switch failure := cmp.Or(r.job.Aborted(), err); {
	case failure == nil:
		r.finish(nil)
	case r.retry(failure):
	case errors.Is(err, backend.ErrRouteLost):
		r.finish(xfer.Errorf(xfer.ErrPeerDown, "%w", err))
	default:
		r.finish(err)
	}
	r.mu.Unlock()
	if wakes {
		runtime.Gosched() // our caller may spin next, and the waiter is queued behind it
	}
}

// finish ends a posting that begin started. It needs r.mu.
func (r *Request) finish(err error) {
	cause := cmp.Or(r.stopped, r.job.Aborted())
	if s := r.ticket.Session(); cause == nil && err != nil && s != nil {
		cause = s.Err() // it explains more than a lane's view of the same event
	}
	if cause != nil {
		if errors.Is(err, xfer.ErrUnconfirmed) {
			cause = xfer.Errorf(cause, "%w", xfer.ErrUnconfirmed)
		}
		err = cause
	} else if err != nil && len(xfer.KindsOf(err)) == 0 { // from an outside backend
		err = xfer.Errorf(xfer.ErrFault, "%w", err)
	}
	if err == nil && r.opts.Notif != nil {
		r.peer.Notify(r.opts.Notif)
	}
	if r.timer != nil {
		r.timer.Stop()
		r.timer = nil
	}
	r.ready.close()
	r.plan.Leave()
	if r.end = spin.Now(); err == nil && !r.dry {
		r.peer.Account.Succeeded(r.backend, r.size.bytes, r.end-r.start, r.route != nil && r.choice.Fallback())
	}
	r.conclude(err)
	r.peer.Leave(&r.ticket) // last, so that whoever waits for that finds the outcome
}

// conclude publishes the outcome.
func (r *Request) conclude(err error) {
	r.ended, r.err = r.posting, r.wrap(err)
	if err == nil {
		r.state.Store(uint32(xfer.Done))
	} else {
		if !r.dry {
			r.peer.Account.Failed(r.backend, err)
		}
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
