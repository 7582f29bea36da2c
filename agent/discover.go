package agent

import (
	"context"

	"github.com/ferryxfer/ferry/internal/discovery"
	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// These calls take the "host:port" of a peer's Config.MetadataListen, or an empty
// address for Config.Directory. They wait for a peer that has yet to start until
// ctx ends, or for Config.Timeout if it has no deadline.

// SendLocalMD has the peer at addr load this agent's metadata or, if addr is
// empty, publishes it in Config.Directory. There it follows every later registration.
func (a *Agent) SendLocalMD(ctx context.Context, addr string) error {
	return a.discover(ctx, "send metadata", "", addr, func(ctx context.Context) error { return a.send(ctx, nil, addr, "") })
}

// SendLocalPartialMD is SendLocalMD for partial metadata, as it is now. A directory keeps it under label.
func (a *Agent) SendLocalPartialMD(ctx context.Context, list memreg.List, addr, label string) error {
	return a.discover(ctx, "send metadata", "", addr, func(ctx context.Context) error {
		if addr == "" && (label == "" || len(label) > xfer.MaxName) {
			return xfer.Errorf(xfer.ErrInvalid, "partial metadata in a directory needs a label of 1 to %d bytes", xfer.MaxName)
		}
		return a.send(ctx, &list, addr, label)
	})
}

func (a *Agent) send(ctx context.Context, scope *memreg.List, addr, label string) error {
	if addr == "" {
		return a.directory.Publish(ctx, scope, label)
	}
	blob, err := a.encodeMD(scope)
	if err == nil {
		err = a.direct.Send(ctx, addr, blob)
	}
	return err
}

// FetchRemoteMD loads the named peer's metadata from its listener at addr or, if
// addr is empty, from Config.Directory. There label selects partial metadata, and the
// peer's later changes, restarts and death arrive by themselves, until InvalidateRemoteMD.
func (a *Agent) FetchRemoteMD(ctx context.Context, name, addr, label string) error {
	return a.discover(ctx, "fetch metadata", name, addr, func(ctx context.Context) error {
		if addr == "" {
			return a.directory.Follow(ctx, name, label)
		}
		blob, err := a.direct.Fetch(ctx, addr)
		if err == nil {
			_, err = a.loadMD(blob, name)
		}
		return err
	})
}

// InvalidateLocalMD has the peer at addr, or all that follow this agent in Config.Directory, forget its metadata.
func (a *Agent) InvalidateLocalMD(ctx context.Context, addr string) error {
	return a.discover(ctx, "invalidate own metadata", "", addr, func(ctx context.Context) error {
		if addr == "" {
			return a.directory.Unpublish(ctx)
		}
		return a.direct.Invalidate(ctx, addr, a.card.Name)
	})
}

func (a *Agent) discover(ctx context.Context, op, peer, addr string, f func(context.Context) error) error {
	return a.doWithin(ctx, a.config.Timeout, op, peer, func(ctx context.Context) error {
		if addr == "" && a.config.Directory == nil {
			return xfer.Errorf(xfer.ErrNotSupported, "there is no address, and no directory: see Config.Directory and FERRY_ETCD_ENDPOINTS")
		}
		return f(ctx)
	})
}

// MetadataAddr is where Config.MetadataListen is bound, or empty.
func (a *Agent) MetadataAddr() string { return a.direct.Addr }

// discoverable implements discovery.Agent.
type discoverable struct{ *Agent }

func (a discoverable) Encode(scope *memreg.List) ([]byte, error) { return a.encodeMD(scope) }
func (a discoverable) Changed() <-chan struct{}                  { return a.regions.Changed() }

func (a discoverable) Version() uint64 {
	_, seq := a.addrs()
	return seq
}

func (a discoverable) Load(blob []byte, want string) (discovery.Run, error) {
	p, err := a.loadMD(blob, want)
	if err != nil {
		return nil, err
	}
	return run{p}, nil
}

// run implements discovery.Run.
type run struct{ *peer.Peer }

func (r run) Forget() {
	if !r.IsSelf() {
		r.Invalidate()
	}
}

func (r run) Answers(ctx context.Context) bool {
	_, err := r.Connect(ctx)
	return err == nil || ctx.Err() != nil
}
