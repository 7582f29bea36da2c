package sim

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// The two backends move no bytes: they tell the world when a write lands. One is
// like CUDA IPC, where nobody checks the copy, and the other like TCP.
func (a *agent) drivers() []backend.Driver {
	driver := func(name string, oneHost bool) backend.Driver {
		return backend.Driver{Name: name, OneHost: oneHost, Serves: backend.Pairs(memreg.DRAM), Open: func(backend.Env) (backend.Backend, error) {
			return transport{a, oneHost}, nil
		}}
	}
	return []backend.Driver{driver("direct", true), driver("relay", false)}
}

type transport struct {
	agent  *agent
	direct bool
}

func (transport) Close() {}

func (t transport) Connect(p *backend.Peer) backend.Conn {
	a, at := t.agent, t.agent.world.places[p.Name]
	a.conns.Add(1)
	a.world.locked(func() {
		if run := a.loaded[at]; run != nil && run.card.Process == p.Process {
			a.linked[at] = true
		}
	})
	return &conn{transport: t, peer: p, pending: map[uint64]*backend.Job{}, opening: make(chan struct{}, 1)}
}

// conn is its own only route.
type conn struct {
	transport
	peer    *backend.Peer
	mapped  backend.Cache[bool]
	opening chan struct{} // held while the lane opens
	reading sync.WaitGroup

	mu      sync.Mutex
	lane    net.Conn
	sent    uint64
	pending map[uint64]*backend.Job // by the number of their chunk
}

func (c *conn) Routes() []backend.Offer           { return []backend.Offer{{Route: c}} }
func (*conn) Applies(*backend.Plan) bool          { return true }
func (*conn) Describe(*backend.Plan) backend.Info { return backend.Info{} }

func (c *conn) Grant(*backend.Region, uint32) (backend.Grant, error) {
	return backend.Grant{Direct: c.direct}, nil
}

func (c *conn) Close() {
	c.reading.Wait()
	c.agent.conns.Add(-1)
}

func (c *conn) Check(plan *backend.Plan) error {
	if c.direct {
		return c.mapped.Check(plan.Remote)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lane == nil {
		return backend.ErrUnprepared
	}
	return nil
}

func (c *conn) Prepare(ctx context.Context, plan *backend.Plan) error {
	if c.direct {
		return c.mapped.Fill(ctx, c.peer.Control, plan.Remote, 0, func(*backend.Region, backend.Grant) (bool, func(), error) { return true, nil, nil })
	}
	select {
	case c.opening <- struct{}{}:
		defer func() { <-c.opening }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if c.Check(plan) == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.agent.world.timeout)
	defer cancel()
	lane := &backend.Lane{TCP: true}
	if _, err := c.peer.Control.OpenLane(ctx, lane); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lane = lane.Conn
	c.reading.Go(func() { c.readReplies(lane.Conn) })
	return nil
}

// chunk is the whole of a relayed write, and reply its answer.
type (
	chunk struct {
		Number, Write, Gen uint64
		Posted             backend.Stamp
	}
	reply struct{ Number, Outcome uint64 }
)

var outcomes = []error{nil, xfer.ErrStale, xfer.ErrFenced}

func (c *conn) Start(job *backend.Job) {
	w := c.agent.world
	write := w.writeOf(job.Plan)
	if c.direct {
		go func() {
			for step := 0; step < 3 && job.Aborted() == nil; step++ {
				time.Sleep(write.step) // a copy that has begun cannot be stopped
				c.agent.whenRunning(func() { w.land(write) })
			}
			job.Finish(job.Aborted())
		}()
		return
	}
	c.mu.Lock()
	lane := c.lane
	if c.sent++; lane != nil {
		c.pending[c.sent] = job
		must(binary.Write(lane, binary.LittleEndian, chunk{c.sent, write.id, job.Plan.Remote[0].Gen, job.Posted}))
	}
	c.mu.Unlock()
	if lane == nil {
		job.Finish(backend.ErrRouteLost)
	}
}

// finish ends the pending jobs that match.
func (c *conn) finish(err error, match func(number uint64, job *backend.Job) bool) {
	var ended []*backend.Job
	c.mu.Lock()
	for number, job := range c.pending {
		if match(number, job) {
			ended = append(ended, job)
			delete(c.pending, number)
		}
	}
	c.mu.Unlock()
	for _, job := range ended {
		job.Finish(err)
	}
}

func (c *conn) Cancel(job *backend.Job) {
	c.finish(xfer.ErrUnconfirmed, func(_ uint64, pending *backend.Job) bool { return pending == job && job.Aborted() != nil })
}

func (c *conn) readReplies(lane net.Conn) {
	hangUp := func() { must(lane.Close()) }
	defer context.AfterFunc(c.peer.Context, hangUp)()
	var answered uint64
	var quiet time.Duration
	defer c.peer.Control.Watch(func(beat backend.Heartbeat) bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		if quiet += beat.Interval; len(c.pending) == 0 || answered > 0 {
			quiet = 0
		} else if quiet >= c.agent.world.timeout {
			hangUp()
		}
		moved := answered > 0
		answered = 0
		return moved
	})()
	for r := new(reply); binary.Read(lane, binary.LittleEndian, r) == nil; {
		c.mu.Lock()
		answered++
		c.mu.Unlock()
		c.finish(outcomes[r.Outcome], func(number uint64, _ *backend.Job) bool { return number == r.Number })
	}
	hangUp()
	c.mu.Lock()
	c.lane = nil
	last := c.sent
	c.mu.Unlock()
	c.finish(xfer.Errorf(xfer.ErrPeerDown, "%w", xfer.ErrUnconfirmed), func(number uint64, _ *backend.Job) bool { return number <= last })
}

func (c *conn) Accept(lane *backend.Lane) ([]byte, func(), error) {
	w, guard := c.agent.world, c.peer.Control.NewGuard()
	return nil, func() {
		for in := new(chunk); binary.Read(lane.Conn, binary.LittleEndian, in) == nil; {
			_, err := guard.Enter(in.Posted, []uint64{in.Gen})
			if err == nil {
				w.mu.Lock()
				w.land(w.writes[in.Write])
				w.mu.Unlock()
				guard.Leave()
			}
			outcome := slices.IndexFunc(outcomes, func(o error) bool { return errors.Is(err, o) })
			must(binary.Write(lane.Conn, binary.LittleEndian, reply{in.Number, uint64(outcome)}))
		}
	}, nil
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
