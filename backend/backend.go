// Package backend is what a transport or a kind of storage implements, and what
// it is given. An agent takes outside backends in Config.Drivers, and package
// backendtest holds them to the contract.
//
// A backend only moves the bytes of a checked plan. Validation, merging,
// selection, notifications, deadlines and liveness belong to the layers above.
package backend

import (
	"log/slog"
	"time"

	"github.com/ferryxfer/ferry/memreg"
)

// Driver describes a backend, and starts it for an agent. It has either Open or
// OpenStore. If that fails, the agent runs without the backend and Path gives
// the reason. For a backend that Config.Backends names, any error but an
// Expected one keeps the agent from starting.
type Driver struct {
	// Name is in lower case. Peers use the backend only if both have this name.
	Name string
	// Serves lists the kinds of memory between which the backend copies.
	Serves []Pair
	// OneHost limits the backend to peers that run on this host as the same user.
	OneHost bool

	// Open starts a backend that reaches the memory of peers.
	Open func(Env) (Backend, error)
	// OpenStore starts one whose far end is storage. Its remote kinds are its
	// own, from memreg.FirstCustomKind up.
	OpenStore func(Env) (Store, error)
}

// Pair is the kinds of memory on the two sides of a request.
type Pair struct{ Local, Remote memreg.Kind }

// Pairs lists every pair of the given kinds.
func Pairs(kinds ...memreg.Kind) (all []Pair) {
	for _, local := range kinds {
		for _, remote := range kinds {
			all = append(all, Pair{local, remote})
		}
	}
	return all
}

// Env is what a backend knows of its agent.
type Env struct {
	// Timeout is how long a transfer may go without progress.
	Timeout time.Duration
	// Named is Config.Backends.
	Named []string
	Log   *slog.Logger
}

// Backend is one transport of one agent.
type Backend interface {
	// Connect is called for each new control link to a peer that has the backend
	// too. It must not block, or call the peer's Control.
	Connect(*Peer) Conn
	// Close is called after every Conn is closed and every region released.
	Close()
}

// Conn is a backend's state for one control link. It plays both parts: it
// reaches the peer's memory, and lets the peer reach ours.
type Conn interface {
	// Routes lists the ways to the peer's memory, fastest first.
	Routes() []Offer
	// Grant answers the peer's GrantRequest. The region is ours, or nil if the request named none.
	Grant(r *Region, part uint32) (Grant, error)
	// Accept answers the peer's OpenLane. The agent sends the reply, runs serve
	// in a goroutine, and closes the lane's connection when the link goes down.
	Accept(*Lane) (reply []byte, serve func(), err error)
	// Close is called once the link is down and every job and serve has ended.
	// Access that the peer was granted from another host must end with it.
	Close()
}

// Store is a backend whose target has no link. A program registers the store's
// kind of memory with its own agent, and gives that agent's name as the peer.
type Store interface {
	// Register checks a region of the store's kind before any request can use it. It
	// has no Gen yet, and is released at once if it repeats an earlier registration.
	// What it opens belongs in a Cache, which closes it at deregistration.
	Register(*Region) error
	// Routes lists the ways to the storage, fastest first.
	Routes() []Offer
	// Close is called after every job has ended and every region has been released.
	Close()
}
