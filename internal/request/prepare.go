package request

import (
	"context"
	"errors"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/xfer"
)

// proceed starts a goroutine that does what a post may not wait for, and then runs
// the job. Failure is what ended the job before, or nil. It needs r.mu.
func (r *Request) proceed(failure error) {
	ctx, cancel := context.WithCancelCause(context.Background())
	r.cancel, r.route = cancel, nil
	go func() {
		var choice route.Choice
		err := r.prepare(ctx, failure, &choice)
		r.mu.Lock()
		cancel(nil)
		r.cancel = nil
		if failure == nil || err == nil {
			r.choice.Set(&choice)
		}
		aborted := r.job.Aborted()
		if err == nil && aborted == nil && r.moves() {
			r.run()
			return
		}
		defer r.mu.Unlock()
		if aborted == nil || !r.retry(aborted) {
			r.finish(err)
		}
	}()
}

// maxRetries ends a posting whose routes or regions keep vanishing.
const maxRetries = 8

// retry starts the posting over, if its failure may not stand. It needs r.mu.
//
//   - A route that was lost has moved nothing, and another may work.
//   - A region that was dropped may be covered by another registration.
//   - A fence may turn out to have come before the posting.
//
// Copying the same bytes again does no harm, as long as none from before is still
// on its way. After a fence, the owner turns those away.
func (r *Request) retry(failure error) bool {
	switch {
	case r.stopped != nil || r.retries == maxRetries:
		return false
	case errors.Is(failure, xfer.ErrFenced) && !r.stored:
		r.peer.Unbind(&r.ticket)
		failure = xfer.ErrFenced
	case errors.Is(failure, xfer.ErrUnconfirmed):
		return false
	case !errors.Is(failure, backend.ErrRouteLost) && (r.stored || !errors.Is(failure, xfer.ErrStale)):
		return false
	}
	r.retries++
	r.job.Reset()
	r.proceed(failure)
	return true
}

// prepare runs without r.mu. Nothing else changes the plan, the options or the ticket meanwhile.
func (r *Request) prepare(ctx context.Context, failure error, choice *route.Choice) error {
	var s *peer.Session
	var err error
	if r.plan.Bytes > 0 && !r.stored {
		if s, err = r.peer.Bind(ctx, &r.ticket); err != nil && errors.Is(failure, xfer.ErrFenced) {
			return failure // it could not be shown to have come after the fence
		}
	}
	if err == nil {
		err = r.ready.wait(ctx)
	}
	switch {
	case err != nil || r.plan.Bytes == 0:
		return err
	case r.stored:
		return r.engine.Storage.Prepare(ctx, &r.plan.Plan, r.opts.Strict, choice)
	case errors.Is(failure, xfer.ErrStale):
		if err = s.Refresh(ctx, r.plan.Remote); !errors.Is(err, xfer.ErrStale) {
			return failure
		}
	default:
		err = s.Prepare(ctx, &r.plan.Plan, r.opts.Strict, choice)
	}
	for errors.Is(err, xfer.ErrStale) && s.Err() == nil && ctx.Err() == nil && r.switchRegions() {
		err = s.Prepare(ctx, &r.plan.Plan, r.opts.Strict, choice)
	}
	return err
}

// switchRegions moves the posting to the registrations that remain. It reports false if they do not cover it.
func (r *Request) switchRegions() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.plan
	if old.Live() || r.enterRebound() != nil {
		return false
	}
	old.Leave()
	return true
}
