// Package backend is the interface between an agent and the transports that
// move its bytes, and the selector that chooses among them.
//
// A backend only moves the bytes of a checked plan. Validation, merging,
// selection, notifications, deadlines and liveness belong to the layers above.
package backend

import (
	"context"
	"os"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Backend is one transport of one agent.
type Backend interface {
	// Connect is called for each new control link. It must not block.
	Connect(*Peer) Conn
	// Close is called after every Conn is closed and every region forgotten.
	Close()
}

// Conn is a backend's state for one control link. It plays both parts: it
// reaches the peer's memory, and lets the peer reach ours.
type Conn interface {
	// Routes lists the ways to the peer's memory, fastest first.
	Routes() []Route
	// Grant answers the peer's Ask about one of our regions.
	Grant(r *memreg.Region, part uint32) (Grant, error)
	// Accept answers the peer's OpenLane. The agent sends the reply, runs serve
	// in a goroutine, and closes the lane's connection when the link goes down.
	Accept(*Lane) (reply []byte, serve func(), err error)
	// Close is called once the link is down and every job and serve has ended.
	// Access that the peer was granted from another host must end with it.
	Close()
}

// Route is one mechanism for moving bytes. Its methods are called concurrently.
type Route interface {
	// Applies reports whether the route is meant for plans of this shape and these kinds of memory.
	Applies(*xfer.Plan) bool
	// Check returns nil if Start can be called now, ErrUnprepared if Prepare
	// must be called first, and otherwise the reason why the route is of no
	// use. It does not block or allocate.
	Check(*xfer.Plan) error
	// Prepare does the slow part: mapping, pinning, connecting.
	Prepare(context.Context, *xfer.Plan) error
	// Describe says how a plan that has passed Check would move.
	Describe(*xfer.Plan) Info
	// Start begins a job and arranges for its Finish. It waits for no peer, and
	// copies inline only where that is cheaper than a hand-off.
	Start(*Job)
	// Reap is called after jobs have been aborted. It ends those that would
	// otherwise go on waiting.
	Reap()
}

// Info describes a route. Its figures are typical ones, for cost estimates.
type Info struct {
	Mechanism  string
	Detail     string // appended to Mechanism, to spare Describe an allocation
	Latency    time.Duration
	PerSegment time.Duration
	GBps       float64
}

// Estimate is how long plan should take.
func (i Info) Estimate(plan *xfer.Plan) time.Duration {
	return i.Latency + max(time.Duration(len(plan.Segments))*i.PerSegment, time.Duration(float64(plan.Bytes)/i.GBps))
}

// Ask requests access to one of the peer's regions. Part is the backend's to define.
type Ask struct {
	Region *memreg.Region
	Part   uint32
}

// Grant is the owner's answer to an Ask.
type Grant struct {
	Data []byte
	File *os.File // closed once it has been sent or used; only on one host
	// Direct means that the peer can now touch the region unaided, so
	// deregistration must wait for the peer to let go.
	Direct bool
}

// Lane is a data connection between two agents.
type Lane struct {
	Conn *link.Conn
	// TCP lanes are dialled. The others are Unix sockets passed over the control
	// link, and may bring a File, which the agent closes.
	TCP  bool
	File *os.File
	Spec []byte // the opener's parameters
}
