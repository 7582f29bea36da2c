// Package tcp moves any memory between any two agents, and needs no library.
//
// A request is spread over several connections. The owner checks every range,
// and VRAM goes through pinned buffers, so that the kernel, the copy and the
// socket overlap. Connections are authenticated, and encrypted unless both
// agents ask for plaintext.
package tcp

import (
	"context"
	"errors"
	"net"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/relay"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/staging"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// Name selects this backend in Config.Backends.
const Name = "tcp"

// Driver describes the backend.
func Driver(host *resources.Host) backend.Driver {
	return backend.Driver{
		Name: Name, Serves: backend.Pairs(memreg.DRAM, memreg.VRAM),
		Open: func(backend.Env) (backend.Backend, error) { return tcp{host}, nil },
	}
}

type tcp struct{ host *resources.Host }

func (tcp) Close() {}

func (t tcp) Connect(peer *backend.Peer) backend.Conn {
	c := &conn{host: t.host, peer: peer, quota: t.host.Staging.NewQuota()}
	bulk := relay.Shape{Lanes: relay.Lanes(16), Depth: 4, Chunk: staging.BufferSize, Cut: cut}
	if peer.Plaintext {
		bulk.Lanes = relay.Lanes(8)
	}
	c.Route = relay.NewRoute(t.host, peer, bulk, c.open)
	return c
}

// cut keeps a chunk in cache between its copies, unless a GPU needs longer ones to pay for its launches.
func cut(plan *backend.Plan) uint64 {
	if plan.HasVRAM() {
		return staging.BufferSize
	}
	return 256 << 10
}

// conn is its own only route.
type conn struct {
	relay.Route
	host  *resources.Host
	peer  *backend.Peer
	quota *staging.Quota
}

func (c *conn) Routes() []backend.Offer { return []backend.Offer{{Route: c}} }

func (*conn) Applies(*backend.Plan) bool { return true }

func (c *conn) Describe(plan *backend.Plan) backend.Info {
	info := relay.Info("TLS streams", 6)
	if c.peer.Plaintext {
		info = relay.Info("plaintext streams", 10)
	}
	if plan.HasVRAM() {
		info.Detail = ", VRAM staged through pinned memory"
	}
	return info
}

func (c *conn) open(ctx context.Context, shape relay.Shape) (net.Conn, relay.Carrier, error) {
	lane := &backend.Lane{TCP: true, Spec: wire.Marshal(&shape)}
	_, err := c.peer.Control.OpenLane(ctx, lane)
	return lane.Conn, &relay.Stream{Quota: c.quota}, err
}

func (c *conn) Accept(lane *backend.Lane) (reply []byte, serve func(), err error) {
	var shape relay.Shape
	if err := wire.Unmarshal(lane.Spec, &shape); err != nil {
		return nil, nil, err
	}
	return nil, func() {
		relay.Serve(c.host, c.peer, lane.Conn, shape, &relay.Stream{Quota: c.quota})
	}, shape.Check(staging.BufferSize)
}

func (*conn) Grant(*backend.Region, uint32) (backend.Grant, error) {
	return backend.Grant{}, errors.New("tcp grants no direct access")
}
