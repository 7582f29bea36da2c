package tests

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// failures is how many of the fake driver's next calls of each kind fail.
type failures struct{ Pins, Exports, Imports int64 }

// swapFailures returns those that were left.
var swapFailures = cluster.Define("swap failures", func(_ *cluster.Host, f failures) (failures, error) {
	return failures{cluster.Fake.FailPins.Swap(f.Pins), cluster.Fake.FailExports.Swap(f.Exports), cluster.Fake.FailImports.Swap(f.Imports)}, nil
})

func TestOneFailedPinOrMappingDoesNotStick(t *testing.T) {
	needFake(t)
	chunks := with(gpuRoute, func(r *cluster.Route) { r.Source = cluster.VMM })
	for name, c := range map[string]struct {
		route        cluster.Route
		ours, theirs failures
	}{
		"pin of our memory":   {route: cluster.Route{Backend: "nvlink", Remote: vram}, ours: failures{Pins: 1}},
		"pin of their memory": {route: cluster.Route{Backend: "nvlink", Local: vram, Source: cluster.FromAlloc}, ours: failures{Pins: 1}},
		"IPC import":          {route: gpuRoute, ours: failures{Imports: 1}},
		"IPC export":          {route: gpuRoute, theirs: failures{Exports: 1}},
		"chunk import":        {route: chunks, ours: failures{Imports: 1}},
		"chunk export":        {route: chunks, theirs: failures{Exports: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			p := cluster.NewPair(t, c.route, allBackends)
			local, remote := p.Buffers(4 * mib)
			fast := p.Move(xfer.Write, local, remote, cluster.Whole(local))

			local, remote = p.Buffers(4 * mib)
			swapFailures.On(p.Us, c.ours)
			swapFailures.On(p.Target, c.theirs)
			first := p.Create(xfer.Write, local, remote, cluster.Whole(local))
			err := p.Outcome(first)
			require.Zero(t, swapFailures.On(p.Us, failures{}), "the failure happened")
			require.Zero(t, swapFailures.On(p.Target, failures{}), "the failure happened")
			require.NoError(t, err)
			cluster.RequireMoved(xfer.Write, local, remote, cluster.Whole(local))

			require.Equal(t, fast, p.Move(xfer.Write, local, remote, cluster.Whole(local)), "a new request")
			require.Equal(t, fast, p.Run(first).Path(), "the one that met the failure")
			cluster.RequireMoved(xfer.Write, local, remote, cluster.Whole(local))
		})
	}
}

func TestEventHoldsForOnePosting(t *testing.T) {
	eachRoute(t, streamRoutes, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(mib)
		stream, open := userStream(t)
		open()
		for _, atCreation := range []bool{true, false} {
			event := must(cluster.Driver().Record(stream))
			var req *agent.Request
			if after := xfer.WithEvent(uintptr(event)); atCreation {
				req = p.Run(p.Create(xfer.Write, local, remote, cluster.Whole(local), after))
			} else {
				req = p.Run(p.Create(xfer.Write, local, remote, cluster.Whole(local)), after)
			}
			cluster.RequireMoved(xfer.Write, local, remote, cluster.Whole(local))
			require.NoError(t, cluster.Driver().DestroyEvent(event))
			p.Run(req)
			cluster.RequireMoved(xfer.Write, local, remote, cluster.Whole(local))
		}
	})
}
