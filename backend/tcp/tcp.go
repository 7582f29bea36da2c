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

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/relay"
	"github.com/ferryxfer/ferry/backend/internal/staging"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Name selects this backend in Config.Backends.
const Name = "tcp"

// New makes the backend.
func New(host *backend.Host) backend.Backend { return tcp{host} }

type tcp struct{ host *backend.Host }

func (tcp) Close() {}

func (t tcp) Connect(peer *backend.Peer) backend.Conn {
	c := &conn{host: t.host, peer: peer}
	bulk := relay.Shape{Lanes: relay.Lanes(16), Depth: 4, Chunk: staging.BufferSize, Cut: cut}
	if peer.Plaintext {
		bulk.Lanes = relay.Lanes(8)
	}
	c.Route = relay.NewRoute(t.host, peer, bulk, c.open)
	return c
}

// cut keeps a chunk in cache between its copies, unless a GPU needs longer ones to pay for its launches.
func cut(plan *xfer.Plan) uint64 {
	if plan.HasVRAM() {
		return staging.BufferSize
	}
	return 256 << 10
}

// conn is its own only route.
type conn struct {
	relay.Route
	host *backend.Host
	peer *backend.Peer
}

func (c *conn) Routes() []backend.Route { return []backend.Route{c} }

func (*conn) Applies(*xfer.Plan) bool { return true }

func (c *conn) Describe(plan *xfer.Plan) backend.Info {
	info := relay.Info("TLS streams", 6)
	if c.peer.Plaintext {
		info = relay.Info("plaintext streams", 10)
	}
	if plan.HasVRAM() {
		info.Detail = ", VRAM staged through pinned memory"
	}
	return info
}

func (c *conn) open(ctx context.Context, shape relay.Shape) (*link.Conn, relay.Carrier, error) {
	lane := &backend.Lane{TCP: true, Spec: wire.Marshal(&shape)}
	_, err := c.peer.Control.OpenLane(ctx, Name, lane)
	return lane.Conn, &relay.Stream{Pool: c.host.Staging}, err
}

func (c *conn) Accept(lane *backend.Lane) (reply []byte, serve func(), err error) {
	var shape relay.Shape
	if err := wire.Unmarshal(lane.Spec, &shape); err != nil {
		return nil, nil, err
	}
	return nil, func() {
		relay.Serve(c.host, c.peer, lane.Conn, shape, &relay.Stream{Pool: c.host.Staging})
	}, shape.Check(staging.BufferSize)
}

func (*conn) Grant(*memreg.Region, uint32) (backend.Grant, error) {
	return backend.Grant{}, errors.New("tcp grants no direct access")
}
