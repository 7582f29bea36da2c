package share

import (
	"errors"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/xfer"
)

// Exposure says which sides of a copy the application mapped, and so may have protected, truncated or unmapped.
type Exposure uint8

// The exposures.
const (
	Neither Exposure = iota
	LocalSide
	BothSides
)

// Copy is LocalSide.Copy: the remote side is a buffer of ferry's.
func Copy(op xfer.Op, segs []backend.Segment, deltas []uint64) error {
	return LocalSide.Copy(op, segs, deltas)
}

// Copy moves segments within this address space. Deltas, unless nil, is added
// to remote addresses by region. A bad address on an exposed side gives an
// error, whoever handles SIGSEGV and SIGBUS.
func (e Exposure) Copy(op xfer.Op, segs []backend.Segment, deltas []uint64) (err error) {
	if e == Neither || hostmem.GuardWorks() {
		err = hostmem.Guard(func() {
			for i := range segs {
				s := &segs[i]
				move(op, s.Local, remoteOf(s, deltas), s.Len)
			}
		})
	} else {
		err = e.copyInKernel(op, segs, deltas)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, hostmem.ErrFault):
		return xfer.Errorf(xfer.ErrFault, "%w: memory is read-only, or was unmapped while registered", err)
	}
	return xfer.Errorf(xfer.ErrFault, "%w", err)
}

func remoteOf(s *backend.Segment, deltas []uint64) uint64 {
	if deltas == nil {
		return s.Remote
	}
	return s.Remote + deltas[s.R]
}

func move(op xfer.Op, local, remote, n uint64) {
	if op == xfer.Write {
		hostmem.Copy(remote, local, n)
	} else {
		hostmem.Copy(local, remote, n)
	}
}

const (
	// batchSegments keeps a bounce buffer in cache.
	batchSegments = 256
	// bounceBelow is the length of a remote range below which pinning it costs more than a second copy.
	bounceBelow = 4 << 10
)

// batch is some segments, as the kernel takes them.
type batch struct {
	local, remote []hostmem.Range
	bytes         uint64
	bounce        []byte
	flat          [1]hostmem.Range
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (e Exposure) copyInKernel(op xfer.Op, segs []backend.Segment, deltas []uint64) error {
	b := batches.Get().(*batch)
	defer batches.Put(b)
	for part := range slices.Chunk(segs, batchSegments) {
		b.local, b.remote, b.bytes = b.local[:0], b.remote[:0], 0
		for i := range part {
			s := &part[i]
			b.local, b.remote = extend(b.local, s.Local, s.Len), extend(b.remote, remoteOf(s, deltas), s.Len)
			b.bytes += s.Len
		}
		if err := b.copy(op, e); err != nil {
			return err
		}
	}
	return nil
}

func extend(list []hostmem.Range, addr, n uint64) []hostmem.Range {
	if last := len(list) - 1; last >= 0 && list[last].Addr+list[last].Len == addr {
		list[last].Len += n
		return list
	}
	return append(list, hostmem.Range{Addr: addr, Len: n})
}

func (b *batch) copy(op xfer.Op, e Exposure) error {
	if ranges := uint64(len(b.remote)); ranges == 1 || b.bytes >= ranges*bounceBelow {
		return hostmem.KernelCopy(op == xfer.Write, b.local, b.remote, b.bytes)
	}
	b.bounce = slices.Grow(b.bounce, int(b.bytes))
	src, dst, checkSrc, checkDst := b.local, b.remote, true, e == BothSides
	if op == xfer.Read {
		src, dst, checkSrc, checkDst = dst, src, checkDst, checkSrc
	}
	if err := b.pack(xfer.Write, src, checkSrc); err != nil {
		return err
	}
	return b.pack(xfer.Read, dst, checkDst)
}

// pack gathers a list into the bounce buffer (Write), or scatters it from there (Read).
func (b *batch) pack(op xfer.Op, list []hostmem.Range, exposed bool) error {
	at := hostmem.Addr(b.bounce)
	if exposed {
		b.flat[0] = hostmem.Range{Addr: at, Len: b.bytes}
		return hostmem.KernelCopy(op == xfer.Write, list, b.flat[:], b.bytes)
	}
	for _, r := range list {
		move(op, r.Addr, at, r.Len)
		at += r.Len
	}
	return nil
}
