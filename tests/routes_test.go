package tests

import (
	"slices"
	"testing"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// fallsBack reports whether the route is slower than its hardware would allow: RDMA cannot reach a fake GPU.
func fallsBack(r cluster.Route) bool {
	return r.Backend == "ucx" && onVerbs && cluster.Fake != nil && (r.Local == vram || r.Remote == vram)
}

// interruptible avoids reads over UCX's TCP, where UCX 1.22 aborts the owner's
// process if the reader vanishes. make test-rdma has those reads over verbs.
func interruptible(r cluster.Route, op xfer.Op) xfer.Op {
	if r.Backend == "ucx" && !onVerbs {
		return xfer.Write
	}
	return op
}

// routes lists every backend with every kind of memory that it moves, in two processes and in one.
func routes() (all []cluster.Route) {
	for _, r := range []cluster.Route{
		{Backend: "shm"},
		{Backend: "shm", Source: cluster.FromAlloc},
		{Backend: "shm", Local: vram, Remote: vram},
		{Backend: "nvlink", Local: vram, Remote: vram},
		{Backend: "nvlink", Local: vram, Remote: vram, Source: cluster.VMM},
		{Backend: "nvlink", Remote: vram},
		{Backend: "nvlink", Local: vram},
		{Backend: "nvlink", Local: vram, Source: cluster.FromAlloc},
		{Backend: "ucx"},
		{Backend: "ucx", Local: vram, Remote: vram},
		{Backend: "ucx", Remote: vram},
		{Backend: "tcp"},
		{Backend: "tcp", Plaintext: true},
		{Backend: "tcp", Local: vram, Remote: vram},
		{Backend: "tcp", Local: vram, Plaintext: true},
		{Backend: "tcp", Remote: vram, Plaintext: true},
	} {
		all = append(all, r)
		r.InProcess = true
		all = append(all, r)
	}
	return all
}

// faultRoutes has one route for each mechanism, all between two processes.
func faultRoutes() []cluster.Route {
	return slices.DeleteFunc(routes(), func(r cluster.Route) bool {
		return r.InProcess || r.Source == cluster.VMM || r.Backend != "nvlink" && (r.Local == vram || r.Remote == vram)
	})
}

func eachRoute(t *testing.T, routes []cluster.Route, test func(*testing.T, cluster.Route)) {
	for _, r := range routes {
		t.Run(r.String(), func(t *testing.T) {
			if r.Backend == "ucx" {
				needUCX(t)
			}
			test(t, r)
		})
	}
}

func withTimeout(d time.Duration) func(*agent.Config) {
	return func(c *agent.Config) { c.Timeout = d }
}

func allBackends(c *agent.Config) { c.Backends = nil }

var tcpRoute = cluster.Route{Backend: "tcp"}
