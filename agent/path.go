package agent

import (
	"context"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/xfer"
)

// Path returns the route of the latest posting: the backend, the mechanism, and
// why nothing faster was used. If none has been chosen yet it calls
// QueryXferBackend, and so may wait for a connection.
func (r *Request) Path() xfer.Path {
	r.mu.Lock()
	path, chosen, failure := r.choice.Path(), r.choice.Candidate != nil, r.err
	failed := xfer.State(r.state.Load()) == xfer.Failed
	r.mu.Unlock()
	if !chosen && !failed {
		path, failure = r.peer.agent.QueryXferBackend(context.Background(), r)
	}
	if !chosen && failure != nil {
		path.Reason = failure.Error()
	}
	return path
}

// QueryXferBackend returns the route that a request would take now. It connects,
// maps and pins as the request's first posting otherwise would.
func (a *Agent) QueryXferBackend(ctx context.Context, r *Request) (xfer.Path, error) {
	var choice backend.Choice
	plan, err := a.resolve(ctx, "query path", r, &choice)
	if plan == nil && err == nil {
		return xfer.Path{Reason: "there are no bytes to move"}, nil
	}
	return choice.Path(), err
}

// EstimateXferCost returns about how long a request takes once its route is set
// up and idle, from the route's typical rate and latency. It sets the route up
// as QueryXferBackend does.
func (a *Agent) EstimateXferCost(ctx context.Context, r *Request) (time.Duration, error) {
	var choice backend.Choice
	plan, err := a.resolve(ctx, "estimate cost", r, &choice)
	if plan == nil || err != nil {
		return 0, err
	}
	return choice.Info.Estimate(plan), nil
}

// resolve chooses a route outside any posting. It returns no plan for an empty request.
func (a *Agent) resolve(ctx context.Context, op string, r *Request, choice *backend.Choice) (plan *xfer.Plan, err error) {
	if err := a.check(op, r); err != nil || r.size.bytes == 0 {
		return nil, err
	}
	r.mu.Lock()
	plan, strict := r.job.Plan, r.opts.Strict
	r.shared = true
	r.mu.Unlock()
	return plan, a.do(op, r.peer.card.Name, func() error {
		if plan == nil {
			return errReleased
		}
		ctx, cancel := a.bounded(ctx, 2*a.config.Timeout)
		defer cancel()
		s, err := r.peer.connect(ctx)
		if err != nil {
			return err
		}
		defer s.users.Leave()
		if err := enter(plan); err != nil {
			return err
		}
		defer leave(plan)
		return s.prepare(ctx, plan, strict, choice)
	})
}
