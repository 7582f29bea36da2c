//go:build cgo

package ucx

import (
	"context"
	"net"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/relay"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/internal/ucp"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/xfer"
)

// packed relays through a window on each side, between which UCX moves whole
// chunks. Their lists go over an authenticated TCP lane, so the owner never
// parses what an arbitrary host on the fabric could have sent.
type packed struct {
	relay.Route
	conn *conn
}

// laneSpec opens a lane. Emulated RDMA is as fast as the core that drives its
// worker, so there each lane has a worker of its own.
type laneSpec struct {
	relay.Shape `msgpack:",inline"`
	OwnWorker   bool `msgpack:"own_worker"`
}

func newPacked(c *conn) *packed {
	p := &packed{conn: c}
	p.Route = relay.NewRoute(c.host, c.peer, relay.Shape{Lanes: relay.Lanes(4), Depth: 4, Chunk: 512 << 10}, p.open)
	return p
}

func (*packed) Applies(*backend.Plan) bool { return true }

func (p *packed) Check(plan *backend.Plan) error {
	if _, err := p.conn.dialed(); err != nil {
		return err
	}
	return p.Route.Check(plan)
}

func (p *packed) Prepare(ctx context.Context, plan *backend.Plan) error {
	if _, err := p.conn.dial(ctx); err != nil {
		return err
	}
	return p.Route.Prepare(ctx, plan)
}

func (p *packed) Describe(plan *backend.Plan) backend.Info {
	w := p.conn.out.worker()
	info := relay.Info("packed blocks", 15)
	if plan.HasVRAM() {
		info.Mechanism = "packed blocks, staged through pinned memory"
	}
	if info.Detail = w.detail; w.emulated {
		info.GBps = 5
	}
	return info
}

// newWindow returns registered memory for a lane.
func (c *conn) newWindow(shape relay.Shape) (*relay.Window, error) {
	r, err := c.host.Staging.NewWindow(shape.WindowSize())
	if err != nil {
		return nil, err
	}
	if _, err := c.register(r); err != nil {
		r.Release()
		return nil, err
	}
	return &relay.Window{Region: r, Shape: shape}, nil
}

func (p *packed) open(ctx context.Context, shape relay.Shape) (net.Conn, relay.Carrier, error) {
	c := p.conn
	window, err := c.newWindow(shape)
	if err != nil {
		return nil, nil, err
	}
	w := c.out.worker()
	spec := laneSpec{shape, w.emulated && shape.Lanes > 1}
	lane := &backend.Lane{TCP: true, Spec: wire.Marshal(&spec)}
	reply, err := c.peer.Control.OpenLane(ctx, lane)
	if err != nil {
		window.Close()
		return nil, nil, err
	}
	carrier, err := c.newCarrier(window, w, spec.OwnWorker, reply)
	if err != nil {
		_ = lane.Conn.Close() // nothing was sent on it
		window.Close()
		return nil, nil, err
	}
	return lane.Conn, carrier, nil
}

func (c *conn) Accept(lane *backend.Lane) (reply []byte, serve func(), err error) {
	var spec laneSpec
	if err := wire.Unmarshal(lane.Spec, &spec); err != nil {
		return nil, nil, err
	} else if err := spec.Check(4 << 20); err != nil {
		return nil, nil, err
	}
	w, err := c.listener()
	if err != nil {
		return nil, nil, err
	}
	window, err := c.newWindow(spec.Shape)
	if err != nil {
		return nil, nil, err
	}
	if spec.OwnWorker {
		if w, err = c.newWorker(); err == nil {
			window.Region.OnRelease(w.close) // before the window is unmapped
		}
	}
	if err == nil {
		reply, err = c.site(w, window.Region)
	}
	if err != nil {
		window.Close()
		return nil, nil, err
	}
	return reply, func() { relay.Serve(c.host, c.peer, lane.Conn, spec.Shape, window) }, nil
}

// carrier is the initiator's window, and the way to the owner's.
type carrier struct {
	*relay.Window
	worker           *worker
	mem              ucp.Mem
	key              ucp.Key
	delta            uint64
	sender, receiver copier
}

func (c *conn) newCarrier(window *relay.Window, w *worker, ownWorker bool, reply []byte) (*carrier, error) {
	var s site
	err := wire.Unmarshal(reply, &s)
	if err == nil && ownWorker {
		if w, err = c.connect(reply); err == nil {
			window.Region.OnRelease(w.close)
		}
	}
	if err != nil {
		return nil, err
	}
	key, err := w.unpack(s.Key)
	if err != nil {
		return nil, err
	}
	window.Region.OnRelease(func() { w.destroy(key) })
	reg := c.registered.Value(window.Region)
	return &carrier{Window: window, worker: w, mem: reg.mem, key: key, delta: s.Addr - window.Region.Addr}, nil
}

func (c *carrier) op(b relay.Buffer) ucp.Op {
	return ucp.Op{Local: b.Addr, Remote: b.Addr + c.delta, Len: b.Len, Mem: c.mem, Key: c.key}
}

func (c *carrier) Send(p *relay.Pipe, head []byte, b relay.Buffer) error {
	if err := c.sender.copy(c.worker, xfer.Write, c.op(b)); err != nil {
		return err
	}
	return p.Send(head, nil)
}

func (c *carrier) Receive(ctx context.Context, _ *relay.Pipe, p relay.Payload) (relay.Buffer, error) {
	b, _ := c.Stage(ctx, p)
	return b, c.receiver.copy(c.worker, xfer.Read, c.op(b))
}

// copier makes single copies and waits for each.
type copier struct {
	call sched.Call
	plan backend.Plan
	seg  [1]backend.Segment
}

func (c *copier) copy(w *worker, op xfer.Op, o ucp.Op) error {
	c.seg[0] = backend.Segment{Local: o.Local, Remote: o.Remote, Len: o.Len}
	c.plan.Op, c.plan.Segments, c.plan.Bytes = op, c.seg[:], o.Len
	w.submit(c.call.Job(&c.plan), true, func(t *transfer) { t.mems, t.keys = append(t.mems, o.Mem), append(t.keys, o.Key) })
	return c.call.Wait()
}
