// Package backendtest is the conformance suite. It holds a backend, from this
// module or any other, to ferry's contract:
//
//	func TestConformance(t *testing.T) {
//		backendtest.Run(t, backendtest.Suite{Config: config, Backend: "mine"})
//	}
//
// It needs no TestMain, and its agents listen only on loopback. VRAM needs a GPU.
package backendtest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Suite describes one route through a backend that reaches the memory of a peer.
type Suite struct {
	// Config is called once for each agent. Its Listen is ignored.
	Config func() agent.Config
	// Backend is the name that the Path of every request must give.
	Backend string
	// Local and Remote are the kinds of memory at the initiator and at the target.
	Local, Remote memreg.Kind
	// RemoteSource is where the target's memory comes from.
	RemoteSource Source
	// Fallback means that the route is slower than the hardware allows, which Path and the log must then say.
	Fallback bool
	// TwoProcesses puts the target in a child process. The child runs the same
	// test as far as its first call of Run, so give each call a subtest of its own.
	TwoProcesses bool
}

// Source is a way to allocate memory.
type Source int

// The sources of memory.
const (
	Plain     Source = iota // mmap or cuMemAlloc
	FromAlloc               // Agent.Alloc
	VMM                     // CUDA's virtual memory calls, in chunks of 2 MiB
)

// Storage describes a backend whose target has no link. The agent registers the
// storage itself, and gives its own name as the peer.
type Storage struct {
	// Config is called once. Its Listen is ignored.
	Config func() agent.Config
	// Backend is the name that the Path of every request must give.
	Backend string
	// Kind is the backend's own kind of memory. The local side is DRAM.
	Kind memreg.Kind
	// New returns size bytes of new storage, not registered, as a list of one
	// descriptor. Cleanups that it adds to t run after the agent has closed.
	New func(t *testing.T, size uint64) memreg.List
}

// subject is the agents under test.
type subject struct {
	*cluster.Pair
	fallback bool
}

// cases run in this order on one pair of agents.
var cases = []struct {
	name      string
	run       func(subject)
	needsPeer bool
}{
	{"Shapes", shapes, false},
	{"StagingSizes", stagingSizes, false},
	{"PreparedLists", preparedLists, false},
	{"AdjacentAndNestedRegions", adjacentAndNested, false},
	{"ManyRegions", manyRegions, false},
	{"DoneMeansLanded", doneMeansLanded, false},
	{"NotificationFollowsData", notificationFollowsData, false},
	{"NotificationsInOrder", notificationsInOrder, true},
	{"ConcurrentRequests", concurrentRequests, false},
	{"CancelLeavesMemoryAlone", cancelLeavesMemoryAlone, false},
	{"BadRequests", badRequests, false},
	{"StaleAfterDeregistration", staleAfterDeregistration, false},
	{"ReusedAddressIsStale", reusedAddressIsStale, true},
	{"ReplaceOneRegion", replaceOneRegion, true},
	{"Fence", fenceEndsEarlierRequests, true},
	{"OtherDirection", otherDirection, true},
	{"Invalidate", invalidate, true},
}

// Run runs the suite between two agents, each case as a subtest of t.
func Run(t *testing.T, s Suite) {
	config := onLoopback(s.Config)
	if cluster.IsChild() {
		cluster.Serve(config)
		os.Exit(0)
	}
	source := []cluster.Source{Plain: cluster.Plain, FromAlloc: cluster.FromAlloc, VMM: cluster.VMM}[s.RemoteSource]
	p := cluster.Join(t, cluster.Route{Backend: s.Backend, Local: s.Local, Remote: s.Remote, Source: source},
		cluster.NewNode(t, "initiator", cluster.Setup{Config: config()}),
		cluster.NewNode(t, "target", cluster.Setup{Config: config(), Child: s.TwoProcesses}))
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) { c.run(subject{p.In(t), s.Fallback}) })
	}
	log := cluster.Logged.On(p.Us, none{})
	assert.Equal(t, s.Fallback, log != "", "the log: %s", log)
	assert.Equal(t, []xfer.Event{{Peer: "target", Kind: xfer.PeerUp}}, p.GetEvents(), "one link served throughout")
}

// RunStorage runs the cases that need no peer on one agent, each as a subtest of t.
// It sees the storage's contents only by writing and reading them through the agent.
func RunStorage(t *testing.T, s Storage) {
	p := cluster.NewStoragePair(t, cluster.Route{Backend: s.Backend, Remote: s.Kind}, onLoopback(s.Config)(), s.New)
	for _, c := range cases {
		if !c.needsPeer {
			t.Run(c.name, func(t *testing.T) { c.run(subject{Pair: p.In(t)}) })
		}
	}
	assert.Empty(t, cluster.Logged.On(p.Us, none{}))
	assert.Empty(t, p.GetEvents())
}

func onLoopback(config func() agent.Config) func() agent.Config {
	return func() agent.Config {
		c := config()
		c.Listen = "127.0.0.1:0"
		return c
	}
}

const (
	kib = 1 << 10
	mib = 1 << 20
)

type none = struct{}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
