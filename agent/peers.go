package agent

import (
	"context"
	"os"

	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/xfer"
)

// MakeConnection connects to a peer now, rather than on first need. From then
// on each side learns if the other goes down.
func (a *Agent) MakeConnection(ctx context.Context, name string) error {
	return a.withSession(ctx, "connect", name, func(context.Context, *peer.Session) error { return nil })
}

func (a *Agent) withSession(ctx context.Context, op, name string, f func(context.Context, *peer.Session) error) error {
	// Twice the timeout lets a failure to connect come first, which says more.
	return a.doWithin(ctx, 2*a.config.Timeout, op, name, func(ctx context.Context) error {
		p, err := a.peers.Find(name)
		if err != nil {
			return err
		}
		s, err := p.Connect(ctx)
		if err != nil {
			return err
		}
		return f(ctx, s)
	})
}

// FencePeer stops the requests that any run of the named peer posted before the
// call, whether or not it is connected or known. Once it returns nil, none of them
// can touch this agent's memory, so blocks that an aborted request was writing
// can be reused. They fail with ErrFenced. What is posted after it returns works.
//
// A peer that maps our memory has to confirm. If it has not when ctx ends, or
// after Config.Timeout when ctx has no deadline, the error wraps ErrHeld.
func (a *Agent) FencePeer(ctx context.Context, name string) error {
	return a.doWithin(ctx, a.config.Timeout, "fence", name, func(ctx context.Context) error { return a.peers.Fence(ctx, name) })
}

// GetEvents returns the peers that have come up or gone down since the last call. It does not block.
func (a *Agent) GetEvents() []xfer.Event { return a.peers.Events.Take() }

// WaitEvent returns the next event.
func (a *Agent) WaitEvent(ctx context.Context) (xfer.Event, error) {
	event, err := a.peers.Events.Wait(ctx)
	return event, wrap("wait for event", "", err)
}

// ShareFile lets peers on this host open f under a name, until stop is called.
// Memory that they map through it is outside the agent's care: it stays mapped
// whatever happens to the connection, as pointers in users' kernels must.
func (a *Agent) ShareFile(name string, f *os.File) (stop func()) { return a.peers.ShareFile(name, f) }

// OpenRemoteFile returns a copy of what a peer on this host has given to ShareFile.
func (a *Agent) OpenRemoteFile(ctx context.Context, peerName, name string) (f *os.File, err error) {
	err = a.withSession(ctx, "open file", peerName, func(ctx context.Context, s *peer.Session) error {
		f, err = s.OpenFile(ctx, name)
		return err
	})
	return f, err
}
