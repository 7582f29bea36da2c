package backend

import (
	"cmp"
	"context"
	"errors"
	"time"
)

// Offer is a route, and the kinds of memory that it serves.
type Offer struct {
	Route Route
	// Serves may be nil, for all that the Driver serves.
	Serves []Pair
}

// Route is one mechanism for moving bytes. Its methods are called concurrently.
type Route interface {
	// Applies reports whether the route is meant for plans of this shape.
	Applies(*Plan) bool
	// Check returns nil if Start can be called now, ErrUnprepared if Prepare
	// must be called first, and otherwise the reason why the route is of no
	// use. It does not block or allocate.
	Check(*Plan) error
	// Prepare does the slow part: mapping, pinning, connecting. Nil means that Start can be called.
	Prepare(context.Context, *Plan) error
	// Describe says how a plan that has passed Check would move.
	Describe(*Plan) Info
	// Start begins a job and arranges for its Finish. It waits for no peer, and
	// copies inline only where that is cheaper than a hand-off.
	Start(*Job)
	// Cancel hastens the Finish of a job that has been aborted. It may come more
	// than once, or late: it must ignore a job that it does not have, or that is not aborted.
	Cancel(*Job)
}

// ErrUnprepared is what Route.Check returns, unwrapped, when Prepare is needed.
var ErrUnprepared = errors.New("the route is not prepared")

// Expected is a reason for passing over a route that nobody need act on, such
// as the peer being on another host. Any other reason makes a logged fallback.
type Expected string

func (e Expected) Error() string { return string(e) }

// Info describes a route. Its figures are typical ones, for cost estimates.
type Info struct {
	Mechanism  string
	Detail     string // appended to Mechanism, to spare Describe an allocation
	Latency    time.Duration
	PerSegment time.Duration
	GBps       float64
}

// Estimate is how long plan should take.
func (i Info) Estimate(plan *Plan) time.Duration {
	return i.Latency + max(time.Duration(len(plan.Segments))*i.PerSegment, time.Duration(float64(plan.Bytes)/cmp.Or(i.GBps, 1)))
}
