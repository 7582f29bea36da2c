package agent

import (
	"context"
	"time"

	"github.com/ferryxfer/ferry/internal/request"
	"github.com/ferryxfer/ferry/xfer"
)

// Request is a checked transfer. It can be posted any number of times, one at a
// time. The garbage collector frees one that is not released.
type Request struct {
	inner request.Request
	agent *Agent
}

// check fails for a request that is not a's.
func (a *Agent) check(op string, r *Request) error {
	if r == nil || r.agent != a {
		return wrap(op, "", xfer.Errorf(xfer.ErrInvalid, "the request is not one of this agent's"))
	}
	return nil
}

// PostXferReq starts a request. It waits for neither a connection nor the copy,
// though a very short copy is done before it returns. If it fails, no byte has
// moved; failures after that come from Wait or GetXferStatus.
func (a *Agent) PostXferReq(r *Request, opts ...xfer.Option) error {
	if err := a.check("post", r); err != nil {
		return err
	}
	return r.inner.Post(opts)
}

// GetXferStatus returns where a request stands and, if it has failed, why. It does not
// wait for the request. Where pollers crowd the cores, it gives way for up to a millisecond.
func (a *Agent) GetXferStatus(r *Request) (xfer.State, error) {
	if err := a.check("get status", r); err != nil {
		return xfer.Failed, err
	}
	return r.inner.Status()
}

// Wait returns the outcome of the latest posting once it has ended.
//
// If ctx ends first, the error wraps ErrActive and the context's error. The
// transfer goes on, and its buffers are still in use: cancel or release it.
func (r *Request) Wait(ctx context.Context) error { return r.inner.Wait(ctx) }

// Done returns a channel that is closed when the latest posting ends or, before
// the first, when that one does.
func (r *Request) Done() <-chan struct{} { return r.inner.Done() }

// CancelXferReq stops a request, and returns when it no longer touches local
// memory. The request fails with ErrCanceled, unless it had already ended. The
// only error wraps ErrUnconfirmed.
func (a *Agent) CancelXferReq(r *Request) error {
	if err := a.check("cancel", r); err != nil {
		return err
	}
	return r.inner.Cancel()
}

// ReleaseXferReq cancels a request if it is in progress, and frees it. Its
// outcome, path and telemetry can still be read.
func (a *Agent) ReleaseXferReq(r *Request) error {
	if err := a.check("release", r); err != nil {
		return err
	}
	return r.inner.Release()
}

// GetXferTelemetry describes a request's latest posting, which must have ended.
func (a *Agent) GetXferTelemetry(r *Request) (xfer.Telemetry, error) {
	if err := a.check("get telemetry", r); err != nil {
		return xfer.Telemetry{}, err
	}
	return r.inner.Telemetry()
}

// StreamWaitXferReq is StreamWait with no limit of its own.
func (a *Agent) StreamWaitXferReq(r *Request, stream uintptr) error {
	if err := a.check("stream wait", r); err != nil {
		return err
	}
	return r.StreamWait(context.Background(), stream)
}

// StreamWait orders the work that is queued on a CUstream or cudaStream_t from now
// on after the copies of a posted request, whether it succeeds or fails: check its outcome as well.
//
// If our own GPU has been given all of those copies, as it has right after most
// posts on a direct route, it does not block. Otherwise it blocks until the request
// ends: a stream that waited for work that CUDA does not know of could deadlock the
// process. If ctx ends first, the error wraps ErrActive, and the stream is not ordered.
func (r *Request) StreamWait(ctx context.Context, stream uintptr) error {
	return r.inner.StreamWait(ctx, stream)
}

// Path returns the route of the latest posting: the backend, the mechanism, and
// why nothing faster was used. If none has been chosen yet it calls
// QueryXferBackend, and so may wait for a connection.
func (r *Request) Path() xfer.Path {
	path, known := r.inner.Path()
	if known {
		return path
	}
	path, err := r.agent.QueryXferBackend(context.Background(), r)
	if err != nil {
		path.Reason = err.Error()
	}
	return path
}

// QueryXferBackend returns the route that a request would take now. It connects,
// maps and pins as the request's first posting otherwise would.
func (a *Agent) QueryXferBackend(ctx context.Context, r *Request) (xfer.Path, error) {
	path, _, err := a.query(ctx, "query path", r)
	return path, err
}

// EstimateXferCost returns about how long a request takes once its route is set
// up and idle, from the route's typical rate and latency. It sets the route up
// as QueryXferBackend does.
func (a *Agent) EstimateXferCost(ctx context.Context, r *Request) (time.Duration, error) {
	_, cost, err := a.query(ctx, "estimate cost", r)
	return cost, err
}

func (a *Agent) query(ctx context.Context, op string, r *Request) (path xfer.Path, cost time.Duration, err error) {
	if err := a.check(op, r); err != nil {
		return path, 0, err
	}
	// Twice the timeout lets a failure to connect come first, which says more.
	err = a.doWithin(ctx, 2*a.config.Timeout, op, r.inner.PeerName(), func(ctx context.Context) error {
		path, cost, err = r.inner.Query(ctx)
		return err
	})
	return path, cost, err
}
