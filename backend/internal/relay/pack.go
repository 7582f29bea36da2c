package relay

import (
	"context"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// packer copies between users' memory and a buffer. It serves one goroutine.
type packer struct {
	host   *resources.Host
	plan   backend.Plan
	buffer [1]*backend.Region
	used   []*backend.Region
	call   sched.Call
}

// move packs (Write) or unpacks (Read) the Local ranges of segs, which it overwrites.
func (p *packer) move(op xfer.Op, regions []*backend.Region, segs []backend.Segment, b Buffer) error {
	at, n := b.Addr, 0
	for i := range segs {
		s := &segs[i]
		if last := &segs[max(n-1, 0)]; n > 0 && last.Local+last.Len == s.Local && last.L == s.L {
			last.Len += s.Len
		} else {
			t := &segs[n]
			t.Local, t.Len, t.L, t.Remote, t.R = s.Local, s.Len, s.L, at, 0
			n++
		}
		at += s.Len
	}
	kind := regions[segs[0].L].Kind
	if kind == memreg.DRAM && b.Region.Kind == memreg.DRAM {
		return share.Copy(op, segs[:n], nil)
	}
	p.buffer[0] = b.Region
	plan := &p.plan
	plan.Op, plan.LocalKind, plan.RemoteKind, plan.Bytes = op, kind, b.Region.Kind, b.Len
	plan.Local, plan.Remote, plan.Segments = regions, p.buffer[:], segs[:n]
	if len(regions) > n {
		p.narrow()
	}
	gpus := p.host.GPUs
	if gpus.Check(plan) != nil {
		err := gpus.Needs(plan, p.reach)
		if err == nil {
			err = gpus.Lock(context.Background(), plan, true)
		}
		if err != nil {
			return xfer.Errorf(xfer.ErrFault, "%w", err)
		}
	}
	if kind == memreg.VRAM {
		if err := gpus.CheckMapped(plan.Local[segs[0].L], segs[0].Local); err != nil {
			return err
		}
	}
	return gpus.Run(&p.call, plan)
}

func (p *packer) reach(r *backend.Region, _ bool, ordinal int) error {
	if r.Kind == memreg.VRAM {
		return nil // it is in reach of its own GPU, and Lock fails for any other
	}
	return p.host.GPUs.ReachHost(r, ordinal)
}

// narrow lists only the regions that this chunk uses, so that its cost does not
// grow with those of the whole request. A region may be listed more than once.
func (p *packer) narrow() {
	p.used = p.used[:0]
	for i := range p.plan.Segments {
		s := &p.plan.Segments[i]
		if r := p.plan.Local[s.L]; len(p.used) == 0 || p.used[len(p.used)-1] != r {
			p.used = append(p.used, r)
		}
		s.L = uint32(len(p.used) - 1)
	}
	p.plan.Local = p.used
}
