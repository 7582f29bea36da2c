package relay

import (
	"context"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/spin"
)

// Lanes is the number of lanes for large requests, up to most. Each keeps a core busy on either side.
func Lanes(most int) int { return min(max(spin.Cores(), 2), most) }

// Route implements backend.Route, all but Applies and Describe, over two
// groups: small requests have a lane of their own, so they never wait behind large ones.
type Route struct{ express, bulk *Group }

// NewRoute makes a route whose large requests use lanes of the given shape.
func NewRoute(host *resources.Host, peer *backend.Peer, bulk Shape, open Opener) Route {
	express := Shape{Lanes: 1, Depth: 16, Chunk: expressChunk, Spin: spin.Brief + spin.Spare(spin.Brief)}
	return Route{NewGroup(host, peer, express, open), NewGroup(host, peer, bulk, open)}
}

func (r Route) group(plan *backend.Plan) *Group {
	if plan.Bytes <= expressChunk {
		return r.express
	}
	return r.bulk
}

// Check implements backend.Route.
func (r Route) Check(plan *backend.Plan) error { return r.group(plan).Check() }

// Prepare implements backend.Route.
func (r Route) Prepare(ctx context.Context, plan *backend.Plan) error {
	return r.group(plan).Prepare(ctx)
}

// Start implements backend.Route.
func (r Route) Start(job *backend.Job) { r.group(job.Plan).Start(job) }

// Cancel implements backend.Route.
func (r Route) Cancel(job *backend.Job) {
	r.express.Cancel(job)
	r.bulk.Cancel(job)
}

// Close waits for the lanes to close.
func (r Route) Close() {
	r.express.Close()
	r.bulk.Close()
}

// Info describes a relayed route with the given rate.
func Info(mechanism string, gbps float64) backend.Info {
	return backend.Info{Mechanism: mechanism, Latency: 25 * time.Microsecond, PerSegment: 20 * time.Nanosecond, GBps: gbps}
}
