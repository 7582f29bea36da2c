package agent

import (
	"cmp"
	"sync/atomic"

	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/internal/plan"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// CreateXferReq checks a transfer between local and a peer's remote, which pair
// up descriptor by descriptor, and returns a request that is ready to post. The
// peer may be the agent itself, as it is for storage. Blocks move in no fixed order.
func (a *Agent) CreateXferReq(op xfer.Op, local, remote memreg.List, peer string, opts ...xfer.Option) (*Request, error) {
	var r *Request
	err := a.do("create request", peer, func() error {
		p, err := a.peers.FindLoaded(peer)
		if err = cmp.Or(err, a.backends.CheckKind(local.Kind), a.backends.CheckKind(remote.Kind)); err != nil {
			return err
		}
		checked, err := a.requests.Check(p, remote.Kind, func(ours, theirs *region.Table) (*plan.Plan, error) {
			return plan.New(op, local, remote, ours, theirs)
		})
		if err == nil {
			r, err = a.newRequest(p, checked, opts)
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
	peer   *peer.Peer // nil for the local side
	blocks atomic.Pointer[plan.Blocks]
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
	return a.prepare(peer, list.Kind, func(t *region.Table) (*plan.Blocks, error) { return plan.NewBlocks(list, t) })
}

// PrepStridedDlist is PrepXferDlist for strided runs. Its time and memory depend
// on the number of runs, not of blocks.
func (a *Agent) PrepStridedDlist(peer string, runs memreg.Runs) (*Dlist, error) {
	return a.prepare(peer, runs.Kind, func(t *region.Table) (*plan.Blocks, error) { return plan.NewStridedBlocks(runs, t) })
}

func (a *Agent) prepare(name string, kind memreg.Kind, build func(*region.Table) (*plan.Blocks, error)) (*Dlist, error) {
	d := &Dlist{agent: a}
	if err := a.do("prepare list", name, func() (err error) {
		regions := &a.regions.Live
		if err := a.backends.CheckKind(kind); err != nil {
			return err
		} else if name != Local {
			if d.peer, err = a.peers.FindLoaded(name); err != nil {
				return err
			}
			regions = a.requests.Remote(d.peer, kind)
		}
		regions.RLock()
		defer regions.RUnlock()
		blocks, err := build(&regions.Table)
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
		return nil, wrap(what, p.Card.Name, xfer.Errorf(xfer.ErrInvalid, "a list has been released"))
	}
	if a.calls.Closed() {
		return nil, wrap(what, p.Card.Name, xfer.ErrClosed)
	}
	checked, err := plan.NewIndexed(op, ours, localIndices, theirs, remoteIndices)
	if err != nil {
		return nil, wrap(what, p.Card.Name, err)
	}
	r, err := a.newRequest(p, checked, opts)
	return r, wrap(what, p.Card.Name, err)
}

func (a *Agent) newRequest(p *peer.Peer, checked *plan.Plan, opts []xfer.Option) (*Request, error) {
	r := &Request{agent: a}
	if err := r.inner.Init(&a.requests, p, checked, opts); err != nil {
		return nil, err
	}
	return r, nil
}
