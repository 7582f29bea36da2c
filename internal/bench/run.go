package bench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// run is the initiator.
type run struct {
	Options
	control *Target
	agent   *agent.Agent
	pool    *pool
	remote  memreg.List
	cold    Cold
}

// Run measures, with an agent of its own, and emits each result as it comes.
func (t *Target) Run(o Options, emit func(Result) error) (err error) {
	r, ctx := &run{Options: o, control: t}, t.ctx
	defer func() { err = errors.Join(err, r.close()) }()
	if err := r.start(t.config); err != nil {
		return err
	}
	var number uint64
	for _, op := range o.Ops {
		for _, c := range o.Cases {
			t, err := r.transfer(ctx, op, round{c, number, o.Seed})
			if err != nil {
				return err
			}
			if number++; number == 1 {
				r.cold.FirstXferMs = t.FirstXferMs
			}
			if err := emit(r.result(op.String(), t, nil)); err != nil {
				return err
			}
		}
	}
	if !o.PingPong {
		return nil
	}
	s, err := r.pingPong(ctx)
	if err != nil {
		return err
	}
	return emit(r.result("pingpong", nil, &s))
}

func (r *run) close() (err error) {
	if r.agent != nil {
		err = r.agent.Close()
	}
	if r.pool != nil && err == nil {
		r.pool.free()
	}
	return err
}

func (r *run) result(op string, t *Transfer, roundTrip *Summary) Result {
	return Result{r.Label, r.Mode, "both", strings.ToLower(r.Local.String()), strings.ToLower(r.Remote.String()), op, t, roundTrip, r.cold}
}

func (r *run) start(config agent.Config) error {
	size := uint64(4096)
	for _, c := range r.Cases {
		size = max(size, c.poolBytes())
	}
	// The target starts first, so that our own start is timed alone.
	theirs, err := r.control.ask(order{Setup: &poolSpec{r.Remote, size, r.RemoteGPU, r.Alloc}})
	if err != nil {
		return err
	}
	if r.Local == memreg.VRAM || r.Remote == memreg.VRAM {
		if err := timed(&r.cold.CudaInitMs, func() error { return startCUDA(r.GPU) }); err != nil && r.Local == memreg.VRAM {
			return err
		}
	}
	p, err := newPool(poolSpec{r.Local, size, r.GPU, r.Alloc}, initiator)
	if err != nil {
		return err
	}
	r.pool = p
	if err := timed(&r.cold.AgentMs, func() (err error) {
		r.agent, err = agent.New("initiator", config)
		return err
	}); err != nil {
		return err
	}
	if err := timed(&r.cold.RegisterMs, func() error { return p.register(r.agent) }); err != nil {
		return err
	}
	r.cold.RegisteredBytes, r.cold.MetadataBytes = size, len(theirs.Metadata)
	return timed(&r.cold.LoadMs, func() error {
		if _, err := r.agent.LoadRemoteMD(theirs.Metadata); err != nil {
			return err
		}
		r.remote, err = r.agent.RemoteList(r.control.name, "")
		return err
	})
}

// startCUDA loads the driver and makes the GPU's context, as an application will have done.
func startCUDA(gpu int) error {
	driver, err := cuda.Open()
	if err == nil {
		_, err = driver.Available(gpu)
	}
	return err
}

func (r *run) postAndWait(ctx context.Context, req *agent.Request) error {
	if err := r.agent.PostXferReq(req); err != nil {
		return err
	}
	return req.Wait(ctx)
}

// whole returns a function that makes a request, carries it out and releases it.
func (r *run) whole(ctx context.Context, makeRequest func() (*agent.Request, error)) func() error {
	return func() error {
		req, err := makeRequest()
		if err != nil {
			return err
		}
		return cmp.Or(r.postAndWait(ctx, req), r.agent.ReleaseXferReq(req))
	}
}

// transfer checks one case's result, and then times it.
func (r *run) transfer(ctx context.Context, op xfer.Op, c round) (*Transfer, error) {
	a, peer := r.agent, r.control.name
	t := &Transfer{Size: c.Size, Count: c.Count, Layout: "contiguous"}
	if c.Scattered {
		t.Layout = "scattered"
	}
	ours, theirs := c.blocks(initiator, c.Seed), c.blocks(target, c.Seed)
	local, remote := describe(r.pool.List, c.Case, ours), describe(r.remote, c.Case, theirs)
	create := r.whole(ctx, func() (*agent.Request, error) { return a.CreateXferReq(op, local, remote, peer) })
	if err := r.verified(op, c, func() error { return timed(&t.FirstXferMs, create) }); err != nil {
		return nil, err
	}
	t.Verified = true

	all := sequence(c.poolBlocks())
	localPool, remotePool := describe(r.pool.List, c.Case, all), describe(r.remote, c.Case, all)
	var localSide, remoteSide *agent.Dlist
	if err := timed(&t.PrepDlistMs, func() (err error) {
		if localSide, err = a.PrepXferDlist(agent.Local, localPool); err == nil {
			remoteSide, err = a.PrepXferDlist(peer, remotePool)
		}
		return err
	}); err != nil {
		return nil, err
	}
	makeRequest := func() (*agent.Request, error) { return a.MakeXferReq(op, localSide, ours, remoteSide, theirs) }
	req, err := makeRequest()
	if err != nil {
		return nil, err
	}
	for _, method := range []struct {
		summary *Summary
		once    func() error
	}{{&t.Create, create}, {&t.Prepped, r.whole(ctx, makeRequest)}, {&t.Repost, func() error { return r.postAndWait(ctx, req) }}} {
		if *method.summary, err = r.sampleWithCPU(c.Size*uint64(c.Count), method.once); err != nil {
			return nil, err
		}
	}
	estimate, err := a.EstimateXferCost(ctx, req)
	if t.Typical = estimate; err != nil {
		return nil, err
	}
	telemetry, err := a.GetXferTelemetry(req)
	t.PostCallUs, t.Path = micros(telemetry.Post), req.Path()
	return t, cmp.Or(err, a.ReleaseXferReq(req))
}

// sampleWithCPU also counts the processor time of both ends.
func (r *run) sampleWithCPU(bytes uint64, once func() error) (Summary, error) {
	var calls uint64
	var failure error
	used := func() time.Duration {
		theirs, err := r.control.ask(order{})
		if failure = cmp.Or(failure, err); r.Mode == "thread" {
			return theirs.CPU
		}
		return theirs.CPU + cpuTime()
	}
	before := used()
	s, err := sample(r.Iters, r.Seconds/3, bytes, func() error {
		calls++
		return once()
	})
	s.CPUPerGB = float64(used()-before) / float64(calls*bytes)
	return s, cmp.Or(err, failure)
}

// verified fills both pools, runs move, and checks the destination.
func (r *run) verified(op xfer.Op, c round, move func() error) error {
	if _, err := r.control.ask(order{Fill: &c}); err != nil {
		return err
	}
	if err := r.pool.fill(c); err != nil {
		return err
	}
	if err := move(); err != nil {
		return err
	}
	if op == xfer.Read {
		return r.pool.verify(c)
	}
	_, err := r.control.ask(order{Verify: &c})
	return err
}

func (r *run) pingPong(ctx context.Context) (Summary, error) {
	return sample(r.Iters, r.Seconds, 0, func() error {
		if err := r.agent.GenNotif(r.control.name, ping); err != nil {
			return err
		}
		note, err := r.agent.WaitNotif(ctx)
		if err == nil && !bytes.Equal(note.Msg, ping) {
			err = errors.New("the wrong notification came back")
		}
		return err
	})
}
