package backend

import (
	"context"
	"net"
	"os"
	"time"
)

// Peer is what a backend knows of the agent at the far end of a control link.
type Peer struct {
	Name string
	// Process identifies the peer's process; SameProcess means it is ours.
	Process     string
	SameProcess bool
	// SameHost means that the peer runs on our kernel, though perhaps in another container.
	SameHost bool
	// PID is the peer's process as our namespace numbers it, or 0 if it is not visible.
	PID int
	// Plaintext means that both agents have turned encryption off for TCP lanes.
	Plaintext bool
	// Context ends when the link goes down.
	Context context.Context
	Control Control
}

// Control is the control link, as one backend uses it. Its calls reach the backend of the same name at the peer.
type Control interface {
	// RequestGrants has the peer's Conn.Grant answer requests, and calls each with
	// every grant, or with the reason why it was refused. Its own error is for
	// the link or a stale region.
	RequestGrants(ctx context.Context, requests []GrantRequest, each func(i int, g Grant, refusal error)) error
	// OpenLane connects lane.Conn to the peer's Conn.Accept, and returns its reply.
	// The caller closes the connection, at the latest when Peer.Context ends.
	OpenLane(ctx context.Context, lane *Lane) (reply []byte, err error)
	// NewGuard returns a guard for one goroutine that copies on the peer's behalf.
	NewGuard() Guard
	// Watch calls f with each heartbeat, until stop is called. F must not block. It
	// reports whether bytes have moved since its last call, which shows the peer to be alive.
	Watch(f func(Heartbeat) (moved bool)) (stop func())
	// Break takes the link down, which fails the peer's requests and makes it close its Conns.
	Break(cause error)
}

// GrantRequest asks for access to one of the peer's regions. Part is the backend's to define.
type GrantRequest struct {
	Region *Region // nil for something that belongs to no region
	Part   uint32
}

// Grant is the owner's answer to a GrantRequest.
type Grant struct {
	Data []byte
	File *os.File // closed once it has been sent or used; only on one host
	// Direct means that the peer can now touch the region unaided, so
	// deregistration and fences must wait for the peer to let go. It needs a region.
	Direct bool
}

// Lane is a data connection between two agents.
type Lane struct {
	Conn net.Conn
	// TCP lanes are dialled, authenticated, and encrypted unless Peer.Plaintext is set.
	// The others are Unix sockets passed over the control link, and may bring a
	// File, which the agent closes.
	TCP  bool
	File *os.File
	Spec []byte // the opener's parameters
}

// Guard keeps deregistration and fences waiting while we copy to or from our memory for a peer.
type Guard interface {
	// Enter returns our regions of those generations, for a job with that Posted.
	// It fails with xfer.ErrStale or xfer.ErrFenced. The caller checks each range
	// against its region, and does not wait for the peer before Leave.
	Enter(posted Stamp, gens []uint64) ([]*Region, error)
	// Leave ends a successful Enter.
	Leave()
}

// Heartbeat is one tick of a control link.
type Heartbeat struct {
	Interval time.Duration
	// Quiet is how long it is since any watcher of this peer reported that bytes moved.
	Quiet time.Duration
}
