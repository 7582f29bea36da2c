package xfer

import (
	"errors"
	"fmt"
	"strings"
)

// Every error from an agent wraps at least one of these. Test with errors.Is.
var (
	// The call was wrong, and no byte moved.
	ErrInvalid       = errors.New("invalid argument")
	ErrNotRegistered = errors.New("memory is not registered")
	ErrMismatch      = errors.New("local and remote lists differ")
	ErrUnknownPeer   = errors.New("unknown peer")
	ErrBadMetadata   = errors.New("bad metadata")
	ErrNotPosted     = errors.New("request has not been posted")
	ErrActive        = errors.New("request is in progress")
	ErrLimit         = errors.New("over a limit")
	ErrNotSupported  = errors.New("not supported here")
	ErrClosed        = errors.New("agent is closed")

	// There is no acceptable way to the peer, and no byte moved.
	ErrNoRoute  = errors.New("no route")
	ErrSlowPath = errors.New("strict mode forbids a slower route")
	ErrBacklog  = errors.New("peer is not reading its notifications")

	// The transfer ended early, and the destination may hold part of the data.
	ErrStale    = errors.New("stale")
	ErrPeerDown = errors.New("peer is down")
	ErrTimeout  = errors.New("timed out")
	ErrCanceled = errors.New("canceled")
	ErrFenced   = errors.New("fenced by the peer")
	ErrFault    = errors.New("memory or device fault")

	// ErrUnconfirmed comes with another error when bytes that were already sent
	// may still land in the peer's memory.
	ErrUnconfirmed = errors.New("bytes already sent may still land at the peer")

	// ErrHeld means that a transfer or a peer can still touch the memory.
	ErrHeld = errors.New("memory is still held")
)

// Error is the type of every error from an agent.
type Error struct {
	Op      string // such as "read", "register" or "load metadata"
	Peer    string // empty if none is involved
	Backend string // empty if none had been chosen
	Err     error
}

func (e *Error) Error() string {
	var b strings.Builder
	b.WriteString("ferry: " + e.Op)
	if e.Peer != "" {
		fmt.Fprintf(&b, ", peer %q", e.Peer)
	}
	if e.Backend != "" {
		b.WriteString(", over " + e.Backend)
	}
	return b.String() + ": " + e.Err.Error()
}

func (e *Error) Unwrap() error { return e.Err }

// Errorf adds a cause to one of the sentinel errors.
func Errorf(sentinel error, format string, args ...any) error {
	return fmt.Errorf("%w: %w", sentinel, fmt.Errorf(format, args...))
}

// kinds names the sentinels. Where an error wraps several, the first says most.
var kinds = []struct {
	name string
	err  error
}{
	{"held", ErrHeld}, {"closed", ErrClosed}, {"canceled", ErrCanceled}, {"fenced", ErrFenced}, {"peer_down", ErrPeerDown},
	{"timeout", ErrTimeout}, {"stale", ErrStale}, {"fault", ErrFault}, {"backlog", ErrBacklog}, {"slow_path", ErrSlowPath},
	{"no_route", ErrNoRoute}, {"not_supported", ErrNotSupported}, {"limit", ErrLimit}, {"active", ErrActive},
	{"not_posted", ErrNotPosted}, {"bad_metadata", ErrBadMetadata}, {"unknown_peer", ErrUnknownPeer}, {"mismatch", ErrMismatch},
	{"not_registered", ErrNotRegistered}, {"invalid", ErrInvalid}, {"unconfirmed", ErrUnconfirmed},
}

// KindsOf names the sentinels that err wraps, such as "peer_down", the most telling first.
func KindsOf(err error) (names []string) {
	for _, kind := range kinds {
		if errors.Is(err, kind.err) {
			names = append(names, kind.name)
		}
	}
	return names
}

// KindOf is the first of KindsOf, or "other".
func KindOf(err error) string { return append(KindsOf(err), "other")[0] }
