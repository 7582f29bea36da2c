package gpu

import (
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/xfer"
)

// task is the part of a batch that one GPU carries out. Once it is submitted,
// its queue's lock guards it.
type task struct {
	batch  *Batch
	device *Device
	write  bool
	link   *Link
	// seamless means that every region is one allocation, as a copy engine requires.
	seamless bool
	deltas   []uint64 // by remote region: from its owner's addresses to ours
	reaches  []*Reach // likewise

	rest []xfer.Segment
	skip uint64 // bytes of rest[0] already issued
	left uint64 // bytes not yet issued
	own  []xfer.Segment

	running   int // steps in flight
	issuedAll bool
	err       error
	next      *task
}

// takeCopy takes n bytes of the first segment.
func (t *task) takeCopy(n uint64) cuda.Copy {
	s := &t.rest[0]
	reach := t.reaches[s.R]
	c := cuda.Copy{
		Piece: cuda.Piece{Src: s.Local + t.skip, Dst: s.Remote + reach.Delta + t.skip, Len: n},
		Peer:  reach.Peer, SrcDevice: t.device.Ordinal, DstDevice: reach.Ordinal,
	}
	if !t.write {
		c.Src, c.Dst, c.SrcDevice, c.DstDevice = c.Dst, c.Src, c.DstDevice, c.SrcDevice
	}
	if t.skip, t.left = t.skip+n, t.left-n; t.skip == s.Len {
		t.rest, t.skip = t.rest[1:], 0
	}
	return c
}

// takeList fills list with pieces of at most grain bytes, and returns their
// number. It stops before a segment that is better left to a copy engine.
func (t *task) takeList(list []cuda.Entry, grain uint64) (n int) {
	for n < len(list) && len(t.rest) > 0 {
		if first := t.rest[0].Len - t.skip; t.seamless && first >= t.link.bulk {
			break
		} else if first > grain || t.skip > 0 {
			c := t.takeCopy(min(first, grain*uint64(len(list)-n)))
			for at := uint64(0); at < c.Len; at, n = at+grain, n+1 {
				list[n].Set(c.Src+at, c.Dst+at, min(grain, c.Len-at))
			}
			continue
		}
		count, size := listShort(list[n:], t.rest, grain, t.deltas, t.write)
		n, t.rest, t.left = n+count, t.rest[count:], t.left-size
	}
	return n
}

// listShort lists leading segments of at most grain bytes, and returns their
// number and size. It is apart so that its state stays in registers.
//
//go:noinline
func listShort(list []cuda.Entry, segs []xfer.Segment, grain uint64, deltas []uint64, write bool) (n int, size uint64) {
	segs = segs[:min(len(segs), len(list))]
	for list = list[:len(segs)]; n < len(segs) && segs[n].Len <= grain; n++ {
		s := &segs[n]
		if remote := s.Remote + deltas[s.R]; write {
			list[n].Set(s.Local, remote, s.Len)
		} else {
			list[n].Set(remote, s.Local, s.Len)
		}
		size += s.Len
	}
	return n, size
}

type taskList struct{ first, last *task }

func (l *taskList) push(t *task) {
	if t.next = nil; l.first == nil {
		l.first = t
	} else {
		l.last.next = t
	}
	l.last = t
}

func (l *taskList) pop() *task {
	t := l.first
	if l.first = t.next; l.first == nil {
		l.last = nil
	}
	return t
}

// finish reports the tasks to their batches. No lock may be held.
func (l *taskList) finish() {
	for l.first != nil {
		t := l.pop()
		t.batch.taskEnded(t.err)
	}
}
