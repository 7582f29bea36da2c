package tests

import (
	"testing"

	"github.com/ferryxfer/ferry/backend/backendtest"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
)

// TestConformance holds every route to the contract.
func TestConformance(t *testing.T) {
	eachRoute(t, routes(), func(t *testing.T, r cluster.Route) {
		backendtest.Run(t, backendtest.Suite{
			Config: r.Config, Backend: r.Backend, Local: r.Local, Remote: r.Remote, Fallback: fallsBack(r), TwoProcesses: !r.InProcess,
			RemoteSource: map[cluster.Source]backendtest.Source{cluster.FromAlloc: backendtest.FromAlloc, cluster.VMM: backendtest.VMM}[r.Source],
		})
	})
}
