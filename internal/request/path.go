package request

import (
	"context"
	"errors"
	"time"

	"github.com/ferryxfer/ferry/xfer"
)

// Path returns the route of the latest posting. It reports false if none has been chosen, and none has failed.
func (r *Request) Path() (path xfer.Path, known bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	path, chosen, failed := r.choice.Path(), r.choice.Candidate != nil, xfer.State(r.state.Load()) == xfer.Failed
	if !chosen && failed {
		path.Reason = r.err.Error()
	}
	return path, chosen || failed
}

// Query returns the route that a posting would take now, and about how long it
// would take there. It connects, maps and pins as that posting would.
func (r *Request) Query(ctx context.Context) (path xfer.Path, cost time.Duration, err error) {
	if r.size.bytes == 0 {
		return xfer.Path{Reason: "there are no bytes to move"}, 0, nil
	}
	dry := &Request{dry: true}
	r.mu.Lock()
	if r.plan != nil {
		dry.bind(r.engine, r.peer, r.plan)
		dry.opts.Strict, r.shared = r.opts.Strict, true
	}
	r.mu.Unlock()
	if dry.plan == nil {
		return path, 0, errReleased
	}
	for err = xfer.ErrFenced; errors.Is(err, xfer.ErrFenced); { // a fence is only about moving bytes
		if err = dry.Post(nil); err == nil {
			err = dry.Wait(ctx)
		}
	}
	if errors.Is(err, xfer.ErrActive) {
		_ = dry.Cancel() // no byte is on its way
		err = context.Cause(ctx)
	} else if wrapped, ok := errors.AsType[*xfer.Error](err); ok {
		err = wrapped.Err
	} else {
		cost = dry.choice.Info.Estimate(&dry.plan.Plan)
	}
	return dry.choice.Path(), cost, err
}
