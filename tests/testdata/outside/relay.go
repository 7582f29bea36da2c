// Package outside has two small backends, written as another module would write
// them: with only ferry's public packages.
package outside

import (
	"context"
	"encoding/gob"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Relay reaches a peer's DRAM over one lane, a chunk at a time.
var Relay = backend.Driver{
	Name: "relay", Serves: backend.Pairs(memreg.DRAM),
	Open: func(env backend.Env) (backend.Backend, error) { return relay{env.Timeout}, nil },
}

type relay struct{ timeout time.Duration }

func (r relay) Connect(peer *backend.Peer) backend.Conn { return &conn{relay: r, peer: peer} }
func (relay) Close()                                    {}

// conn is its own only route.
type conn struct {
	relay
	peer *backend.Peer
	turn sync.Mutex // held to open the lane, and for each exchange on it
	lane atomic.Pointer[lane]
}

type lane struct {
	net.Conn
	*gob.Encoder
	*gob.Decoder
}

func newLane(c net.Conn) *lane { return &lane{c, gob.NewEncoder(c), gob.NewDecoder(c)} }

type request struct {
	Op       xfer.Op
	Posted   backend.Stamp
	Gens     []uint64
	Segments []backend.Segment
	Data     []byte
}

type reply struct {
	Failure int // an index into failures
	Data    []byte
}

var failures = []error{nil, xfer.ErrStale, xfer.ErrFenced, xfer.ErrInvalid}

func (c *conn) Routes() []backend.Offer  { return []backend.Offer{{Route: c}} }
func (*conn) Applies(*backend.Plan) bool { return true }

func (*conn) Describe(*backend.Plan) backend.Info {
	return backend.Info{Mechanism: "one lane", Latency: 100 * time.Microsecond, GBps: 0.5}
}

func (c *conn) Check(*backend.Plan) error {
	if c.lane.Load() == nil {
		return backend.ErrUnprepared
	}
	return nil
}

func (c *conn) Prepare(ctx context.Context, _ *backend.Plan) error {
	c.turn.Lock()
	defer c.turn.Unlock()
	if c.lane.Load() != nil {
		return nil
	}
	l := &backend.Lane{TCP: true}
	if _, err := c.peer.Control.OpenLane(ctx, l); err != nil {
		return err
	}
	// The agent closes only the lanes that it has accepted.
	context.AfterFunc(c.peer.Context, func() { _ = l.Conn.Close() })
	c.lane.Store(newLane(l.Conn))
	return nil
}

func (c *conn) Start(job *backend.Job) {
	go func() {
		gens := make([]uint64, len(job.Plan.Remote))
		for i, r := range job.Plan.Remote {
			gens[i] = r.Gen
		}
		job.Finish(eachChunk(job, func(chunk []backend.Segment) error {
			return c.move(job.Plan, &request{Op: job.Plan.Op, Posted: job.Posted, Gens: gens, Segments: chunk})
		}))
	}()
}

// Cancel has nothing to do, since a job looks at Aborted between chunks.
func (*conn) Cancel(*backend.Job) {}

func (c *conn) move(plan *backend.Plan, q *request) error {
	if q.Op == xfer.Write {
		for _, s := range q.Segments {
			q.Data = append(q.Data, plan.Local[s.L].Bytes(s.Local, s.Len)...)
		}
	}
	a, err := c.exchange(q)
	if err != nil {
		c.peer.Control.Break(err)
		return xfer.Errorf(xfer.ErrPeerDown, "%w: %w", err, xfer.ErrUnconfirmed)
	} else if a.Failure == 0 && q.Op == xfer.Read {
		for _, s := range q.Segments {
			a.Data = a.Data[copy(plan.Local[s.L].Bytes(s.Local, s.Len), a.Data):]
		}
	}
	return failures[min(uint(a.Failure), uint(len(failures)-1))]
}

func (c *conn) exchange(q *request) (a reply, err error) {
	c.turn.Lock()
	defer c.turn.Unlock()
	l := c.lane.Load()
	if err = errors.Join(l.SetDeadline(time.Now().Add(c.timeout)), l.Encode(q)); err == nil {
		err = l.Decode(&a)
	}
	return a, err
}

func (*conn) Grant(*backend.Region, uint32) (backend.Grant, error) {
	return backend.Grant{}, errors.New("the relay grants no direct access")
}

func (c *conn) Accept(accepted *backend.Lane) ([]byte, func(), error) {
	return nil, func() {
		l, guard := newLane(accepted.Conn), c.peer.Control.NewGuard()
		for {
			var q request
			var a reply
			if l.Decode(&q) != nil {
				return
			}
			data, err := serve(guard, &q)
			for a.Data = data; a.Failure < len(failures)-1 && !errors.Is(err, failures[a.Failure]); {
				a.Failure++
			}
			if l.Encode(&a) != nil {
				return
			}
		}
	}, nil
}

// serve copies one chunk for the peer, if all of its ranges lie in their regions.
func serve(guard backend.Guard, q *request) (data []byte, err error) {
	regions, err := guard.Enter(q.Posted, q.Gens)
	if err != nil {
		return nil, err
	}
	defer guard.Leave()
	var size uint64
	for _, s := range q.Segments {
		if int(s.R) >= len(regions) || regions[s.R].Kind != memreg.DRAM || !regions[s.R].Contains(s.Remote, s.Len) || s.Len > maxChunk-size {
			return nil, xfer.ErrInvalid
		}
		size += s.Len
	}
	for _, s := range q.Segments {
		if q.Op == xfer.Read {
			data = append(data, regions[s.R].Bytes(s.Remote, s.Len)...)
		} else {
			q.Data = q.Data[copy(regions[s.R].Bytes(s.Remote, s.Len), q.Data):]
		}
	}
	return data, nil
}
