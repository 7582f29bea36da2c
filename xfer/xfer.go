// Package xfer holds the vocabulary of a transfer: operations, options, states,
// paths, events and errors.
package xfer

import (
	"fmt"
	"strings"
	"time"
)

// Limits. Input past one is refused with ErrLimit.
const (
	MaxDescs   = 1 << 25 // descriptors or indices in one request
	MaxBlocks  = 1 << 40 // blocks in one prepared list
	MaxRegions = 1 << 21 // regions of one agent
	MaxPeers   = 4096    // peers of one agent
	MaxNotif   = 1 << 20 // bytes in one notification
	MaxName    = 1024    // bytes in an agent's name or a region's label
)

// Op is the direction of a transfer, as the agent that posts it sees it.
type Op uint8

// The operations.
const (
	Read  Op = iota // from the peer's memory into ours
	Write           // from our memory into the peer's
)

func (o Op) String() string {
	switch o {
	case Read:
		return "read"
	case Write:
		return "write"
	}
	return fmt.Sprintf("Op(%d)", uint8(o))
}

// ParseOp reads "read" or "write" in any case.
func ParseOp(s string) (Op, error) {
	for _, op := range []Op{Read, Write} {
		if strings.EqualFold(strings.TrimSpace(s), op.String()) {
			return op, nil
		}
	}
	return 0, fmt.Errorf("unknown operation %q: use read or write", s)
}

// State is where a request stands.
type State uint32

// The states. A request that is Done or Failed can be posted again.
const (
	Created State = iota
	InProgress
	Done
	Failed
)

func (s State) String() string {
	return [...]string{"created", "in progress", "done", "failed"}[s]
}

// Path is the route that a request takes.
type Path struct {
	Backend   string `json:"backend"`
	Mechanism string `json:"mechanism"`
	// Reason says why nothing faster was used.
	Reason string `json:"reason"`
	// Fallback is true if a faster route should have worked and did not.
	Fallback bool `json:"fallback"`
}

func (p Path) String() string {
	if p.Backend == "" {
		return "none (" + p.Reason + ")"
	}
	return fmt.Sprintf("%s: %s (%s)", p.Backend, p.Mechanism, p.Reason)
}

// Telemetry describes a request's latest posting.
type Telemetry struct {
	Start    time.Time
	Post     time.Duration // how long PostXferReq held its caller
	Duration time.Duration // from Start to the end of the request
	Bytes    uint64
	Descs    int // descriptors given
	Segments int // left after neighbours were merged
}

// Notif is a message from a peer.
type Notif struct {
	From string
	Msg  []byte
}

// Event is a change in the connection to a peer.
type Event struct {
	Peer string
	Kind EventKind
	// Err says why the peer is down, or why notifications were lost.
	Err error
	// Orderly means that the cause is the peer's own Close.
	Orderly bool
	// Count is the number of notifications or events that were lost.
	Count int
}

// EventKind says what an Event reports.
type EventKind uint8

// The kinds of event.
const (
	PeerUp EventKind = iota
	PeerDown
	// NotifsLost means that Count notifications in a row to the peer were never
	// confirmed, and will not be sent again. Some may have arrived.
	NotifsLost
	// EventsLost stands for Count older events that nobody read in time.
	EventsLost
)

func (k EventKind) String() string {
	return [...]string{"peer up", "peer down", "notifications lost", "events lost"}[k]
}
