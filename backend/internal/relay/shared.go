package relay

import (
	"context"
	"errors"
	"net"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/staging"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// NewSharedRoute relays through shared host memory, to a peer on this host, whose
// backend's Accept calls AcceptShared.
func NewSharedRoute(host *resources.Host, peer *backend.Peer, bulk Shape) Route {
	return NewRoute(host, peer, bulk, func(ctx context.Context, shape Shape) (net.Conn, Carrier, error) {
		release, err := host.Staging.Reserve(memreg.DRAM, shape.WindowSize())
		if err != nil {
			return nil, nil, err
		}
		mem, file, err := hostmem.NewShared(shape.WindowSize())
		if err != nil {
			release()
			return nil, nil, err
		}
		window := &Window{staging.Own(mem), shape}
		window.Region.OnRelease(release)
		lane := &backend.Lane{File: file, Spec: wire.Marshal(&shape)}
		if _, err := peer.Control.OpenLane(ctx, lane); err != nil {
			window.Close()
			return nil, nil, err
		}
		return lane.Conn, window, nil
	})
}

// AcceptShared is the owner's side of NewSharedRoute.
func AcceptShared(host *resources.Host, peer *backend.Peer, lane *backend.Lane) (reply []byte, serve func(), err error) {
	var shape Shape
	if err := wire.Unmarshal(lane.Spec, &shape); err != nil {
		return nil, nil, err
	}
	if err := shape.Check(4 << 20); err != nil {
		return nil, nil, err
	}
	if lane.File == nil {
		return nil, nil, errors.New("the lane came without its memory")
	}
	mem, err := hostmem.MapShared(lane.File, shape.WindowSize())
	if err != nil {
		return nil, nil, err
	}
	return nil, func() { Serve(host, peer, lane.Conn, shape, &Window{staging.Own(mem), shape}) }, nil
}
