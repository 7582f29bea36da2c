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

// take removes n bytes of the first segment, and returns their addresses in this process.
func (t *task) take(n uint64) (local, remote uint64) {
	s := &t.rest[0]
	local, remote = s.Local+t.skip, s.Remote+t.deltas[s.R]+t.skip
	if t.skip, t.left = t.skip+n, t.left-n; t.skip == s.Len {
		t.rest, t.skip = t.rest[1:], 0
	}
	return local, remote
}

// takeCopy is take, for a copy of its own.
func (t *task) takeCopy(n uint64) cuda.Copy {
	reach := t.reaches[t.rest[0].R]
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
	for n < len(list) && len(t.rest) > 0 {
		if first := t.rest[0].Len - t.skip; t.seamless && first >= t.link.bulk {
			break
		} else if first > grain || t.skip > 0 {
			// Pieces are of equal length, as a block of the kernel waits for its longest.
			piece := (first-1)/((first-1)/grain+1)&^255 + 256
			size := min(first, piece*uint64(len(list)-n))
			local, remote := t.take(size)
			for at := uint64(0); at < size; at, n = at+piece, n+1 {
				list[n].Set(local+at, remote+at, min(piece, size-at))
			}
			continue
		}
		count, size := listShort(list[n:], t.rest, grain, t.deltas)
		n, t.rest, t.left = n+count, t.rest[count:], t.left-size
	}
	return n
}

// listShort lists leading segments of at most grain bytes, and returns their
// number and size. It is apart so that its state stays in registers.
//
//go:noinline
func listShort(list []cuda.Entry, segs []xfer.Segment, grain uint64, deltas []uint64) (n int, size uint64) {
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
