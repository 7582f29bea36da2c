package gpu

import (
	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/xfer"
)

// task is what a queue keeps for a job.
type task struct {
	*sched.Cursor
	device *Device
	write  bool
	link   *Link
	// seamless means that a copy engine can cross each region, but for the ends that its Pages has.
	seamless bool
	deltas   []uint64 // by remote region: from its owner's addresses to ours
	reaches  []*Reach // likewise
	pages    []*Pages // by local region
}

func (t *task) reset(d *Device, plan *backend.Plan, cursor *sched.Cursor) {
	t.Cursor, t.device, t.write, t.link, t.seamless = cursor, d, plan.Op == xfer.Write, SameGPU, true
	t.deltas, t.reaches, t.pages = t.deltas[:0], t.reaches[:0], t.pages[:0]
	note := func(reach *Reach) {
		if t.seamless = t.seamless && reach.Seamless && (reach.Pages == nil || !reach.Pages.ragged.Load()); reach.Link.GBps < t.link.GBps {
			t.link = reach.Link
		}
	}
	// A region without a Reach belongs to another GPU's part of the job.
	for _, r := range plan.Local {
		var pages *Pages
		if reach, _ := d.Reach(r); reach != nil {
			pages = reach.Pages
			note(reach)
		}
		t.pages = append(t.pages, pages)
	}
	for _, r := range plan.Remote {
		var delta uint64
		reach, _ := d.Reach(r)
		if reach != nil {
			delta = reach.Delta
			note(reach)
		}
		t.deltas, t.reaches = append(t.deltas, delta), append(t.reaches, reach)
	}
}

// take removes n bytes of the first segment, and returns their addresses in this process.
func (t *task) take(n uint64) (local, remote uint64) {
	s := &t.Rest[0]
	local, remote = s.Local+t.Skip, s.Remote+t.deltas[s.R]+t.Skip
	if t.Skip, t.Left = t.Skip+n, t.Left-n; t.Skip == s.Len {
		t.Rest, t.Skip = t.Rest[1:], 0
	}
	return local, remote
}

// extent is how many of the first segment's next n bytes a copy engine can take in one call.
func (t *task) extent(n uint64) uint64 {
	s := &t.Rest[0]
	return t.reaches[s.R].Pages.extent(s.Remote+t.Skip, t.pages[s.L].extent(s.Local+t.Skip, n))
}

// takeCopy is take, for a copy of its own.
func (t *task) takeCopy(n uint64) cuda.Copy {
	reach := t.reaches[t.Rest[0].R]
	c := cuda.Copy{Peer: reach.Peer, SrcDevice: t.device.Ordinal, DstDevice: reach.Ordinal}
	c.Src, c.Dst = t.take(n)
	if c.Len = n; !t.write {
		c.Src, c.Dst, c.SrcDevice, c.DstDevice = c.Dst, c.Src, c.DstDevice, c.SrcDevice
	}
	return c
}

// takeList fills list with pieces of at most grain bytes, and returns their
// number. It stops before a segment that is better left to a copy engine.
func (t *task) takeList(list []cuda.Entry, grain uint64) (n int) {
	for n < len(list) && len(t.Rest) > 0 {
		if first := t.Rest[0].Len - t.Skip; t.seamless && first >= t.link.bulk {
			break
		} else if first > grain || t.Skip > 0 {
			// Pieces are of equal length, as a block of the kernel waits for its longest.
			piece := (first-1)/((first-1)/grain+1)&^255 + 256
			size := min(first, piece*uint64(len(list)-n))
			local, remote := t.take(size)
			for at := uint64(0); at < size; at, n = at+piece, n+1 {
				list[n].Set(local+at, remote+at, min(piece, size-at))
			}
			continue
		}
		count, size := listShort(list[n:], t.Rest, grain, t.deltas)
		n, t.Rest, t.Left = n+count, t.Rest[count:], t.Left-size
	}
	return n
}

// listShort lists leading segments of at most grain bytes, and returns their
// number and size. It is apart so that its state stays in registers.
//
//go:noinline
func listShort(list []cuda.Entry, segs []backend.Segment, grain uint64, deltas []uint64) (n int, size uint64) {
	segs = segs[:min(len(segs), len(list))]
	list = list[:len(segs)]
	for i := range segs {
		s := &segs[i]
		length := s.Len
		if length > grain {
			return i, size
		}
		size += length
		list[i].Set(s.Local, s.Remote+deltas[s.R], length)
	}
	return len(segs), size
}
