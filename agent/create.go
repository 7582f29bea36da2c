package agent

import (
	"sync/atomic"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// CreateXferReq checks a transfer between local and a peer's remote, which pair
// up descriptor by descriptor, and returns a request that is ready to post. The
// peer may be the agent itself. Blocks move in no fixed order.
func (a *Agent) CreateXferReq(op xfer.Op, local, remote memreg.List, peer string, opts ...xfer.Option) (*Request, error) {
	var r *Request
	err := a.do("create request", peer, func() error {
		p, err := a.loadedPeer(peer)
		if err != nil {
			return err
		}
		a.memory.mu.RLock()
		p.view.mu.RLock()
		plan, err := xfer.NewPlan(op, local, remote, &a.memory.table, &p.view.table)
		p.view.mu.RUnlock()
		a.memory.mu.RUnlock()
		if err == nil {
			r, err = p.newRequest(plan, opts)
		}
		return err
	})
	return r, err
}

// Local stands in place of a peer's name to prepare a list for the local side of requests.
const Local = ""

// Dlist is a list that was checked once, from which MakeXferReq picks blocks by index.
type Dlist struct {
	agent  *Agent
	peer   *peer // nil for the local side
	blocks atomic.Pointer[xfer.Blocks]
}

// Len is the number of blocks, or 0 after ReleaseDlist.
func (d *Dlist) Len() int {
	if blocks := d.blocks.Load(); blocks != nil {
		return blocks.Len()
	}
	return 0
}

// PrepXferDlist prepares a list of a peer's memory, or of ours if peer is Local.
func (a *Agent) PrepXferDlist(peer string, list memreg.List) (*Dlist, error) {
	return a.prepare(peer, func(t *memreg.Table) (*xfer.Blocks, error) { return xfer.NewBlocks(list, t) })
}

// PrepStridedDlist is PrepXferDlist for strided runs. Its time and memory depend
// on the number of runs, not of blocks.
func (a *Agent) PrepStridedDlist(peer string, runs memreg.Runs) (*Dlist, error) {
	return a.prepare(peer, func(t *memreg.Table) (*xfer.Blocks, error) { return xfer.NewStridedBlocks(runs, t) })
}

func (a *Agent) prepare(name string, build func(*memreg.Table) (*xfer.Blocks, error)) (*Dlist, error) {
	d := &Dlist{agent: a}
	if err := a.do("prepare list", name, func() (err error) {
		mu, table := &a.memory.mu, &a.memory.table
		if name != Local {
			if d.peer, err = a.loadedPeer(name); err != nil {
				return err
			}
			mu, table = &d.peer.view.mu, &d.peer.view.table
		}
		mu.RLock()
		defer mu.RUnlock()
		blocks, err := build(table)
		d.blocks.Store(blocks)
		return err
	}); err != nil {
		return nil, err
	}
	return d, nil
}

// ReleaseDlist frees a prepared list early; the garbage collector does so
// otherwise. Requests that were made from it stay valid.
func (a *Agent) ReleaseDlist(d *Dlist) {
	if d != nil {
		d.blocks.Store(nil)
	}
}

// MakeXferReq is CreateXferReq for the chosen blocks of two prepared lists.
func (a *Agent) MakeXferReq(op xfer.Op, local *Dlist, localIndices []int, remote *Dlist, remoteIndices []int,
	opts ...xfer.Option,
) (*Request, error) {
	const what = "make request"
	if local == nil || remote == nil || local.agent != a || remote.agent != a || local.peer != nil || remote.peer == nil {
		return nil, wrap(what, "", xfer.Errorf(xfer.ErrInvalid,
			"this agent must have prepared the local list for agent.Local, and the remote list for a peer"))
	}
	p, ours, theirs := remote.peer, local.blocks.Load(), remote.blocks.Load()
	if ours == nil || theirs == nil {
		return nil, wrap(what, p.card.Name, xfer.Errorf(xfer.ErrInvalid, "a list has been released"))
	}
	if a.calls.Closed() {
		return nil, wrap(what, p.card.Name, xfer.ErrClosed)
	}
	plan, err := xfer.NewIndexedPlan(op, ours, localIndices, theirs, remoteIndices)
	if err != nil {
		return nil, wrap(what, p.card.Name, err)
	}
	r, err := p.newRequest(plan, opts)
	return r, wrap(what, p.card.Name, err)
}

func (p *peer) newRequest(plan *xfer.Plan, opts []xfer.Option) (*Request, error) {
	r := &Request{peer: p, op: plan.Op}
	r.job.Plan, r.job.Owner, r.opts.Strict = plan, (*jobOwner)(r), p.agent.config.Strict
	r.size = size{plan.Bytes, plan.Descs, len(plan.Segments)}
	err := r.apply(opts)
	if err == nil && p.card.Process == processID {
		err = plan.CheckDisjoint()
	}
	if err != nil {
		plan.Recycle()
		return nil, err
	}
	return r, nil
}
