package group

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"unsafe"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/xfer"
)

// DType is the type of the elements that AllReduce sums.
type DType uint32

// The types. Sums are made in float32.
const (
	Float32  = DType(cuda.Float32)
	BFloat16 = DType(cuda.BFloat16)
	Float16  = DType(cuda.Float16)
)

// Method says how a collective on symmetric memory ran.
type Method string

// The methods.
const (
	Multimem   Method = "multimem instructions"
	PeerAccess Method = "peer loads and stores"
)

// AllReduce is collective. It replaces each member's range with the sum over all, in
// place. It runs after the work that is queued on a CUDA stream, 0 being the
// default one, and returns when every member has the result.
func (s *Symmetric) AllReduce(ctx context.Context, dtype DType, stream uintptr) (Method, error) {
	g, element := s.group, cuda.Element(dtype)
	if dtype < Float32 || dtype > Float16 || s.offset%element.Size()+s.len%element.Size() != 0 {
		return "", g.abort(g.rank, xfer.Errorf(xfer.ErrInvalid, "%d bytes at offset %d are not whole elements of type %d", s.len, s.offset, dtype))
	}
	// Each member sums its share for all. The cuts fall on whole words.
	cut := func(rank int) uint64 {
		return min(s.offset+s.len, max(s.offset, (s.offset+(s.len+31)*uint64(rank)/uint64(g.Size()))&^15))
	}
	return s.run(ctx, stream, 0, cuda.CombineArgs{Begin: cut(g.rank), End: cut(g.rank + 1), Element: element},
		func(bool) (from, to []uint64) { return s.buffer.peers, s.buffer.peers })
}

// Broadcast is like AllReduce, and copies the root's range over every other.
func (s *Symmetric) Broadcast(ctx context.Context, root int, stream uintptr) (Method, error) {
	g := s.group
	if root < 0 || root >= g.Size() {
		return "", g.abort(g.rank, xfer.Errorf(xfer.ErrInvalid, "root %d, in a group of %d", root, g.Size()))
	}
	return s.run(ctx, stream, root, cuda.CombineArgs{Begin: s.offset, End: s.offset + s.len}, func(multicast bool) (from, to []uint64) {
		peers := s.buffer.peers
		switch {
		case multicast && g.rank == root:
			to = peers
		case !multicast && g.rank != root:
			to = peers[g.rank:][:1]
		}
		return peers[root:][:1], to
	})
}

// run launches the kernel between two barriers. They are on the host, so that a dead rank cannot hang a GPU.
func (s *Symmetric) run(ctx context.Context, handle uintptr, root int, args cuda.CombineArgs, ends func(multicast bool) (from, to []uint64)) (Method, error) {
	g, b, method := s.group, s.buffer, PeerAccess
	g.mu.Lock()
	err := g.acquire(b)
	g.mu.Unlock()
	if err == nil {
		defer g.release(b)
	}
	if err != nil || b.driver == nil || g.Size() > cuda.MaxRanks {
		return "", g.abort(g.rank, xfer.Errorf(xfer.ErrNotSupported, "it takes GPU memory that has not been freed, and at most %d ranks", cuda.MaxRanks))
	}
	if b.noMulticast == nil && !s.Unicast {
		method, args.Multicast = Multimem, b.multicast
	}
	stream := cuda.Stream{Device: b.Descs[0].Device, Handle: handle}
	// Close does not have to wait for the application's own work on the stream.
	untilClose, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(g.ctx, cancel)()
	if err := s.syncStream(untilClose, stream); err != nil {
		return "", err
	}
	ours := wire.Marshal([]any{method, s.offset, s.len, args.Element, root})
	all, err := g.allGather(ctx, ours)
	if err != nil {
		return "", err
	} else if rank := slices.IndexFunc(all, func(theirs []byte) bool { return !slices.Equal(theirs, ours) }); rank >= 0 {
		return "", g.abort(rank, xfer.Errorf(xfer.ErrMismatch, "its range, type, root or method differs from rank %d's", g.rank))
	}
	if from, to := ends(method == Multimem); len(to) > 0 && args.Begin < args.End {
		args.Sources, args.Targets = uint32(copy(args.From[:], from)), uint32(copy(args.To[:], to))
		blocks := min(uint64(b.driver.Devices()[stream.Device].SMs), 1+(args.End-args.Begin)/(16*cuda.Threads))
		if err := b.driver.Combine(stream, int(blocks), &args); err != nil {
			return "", g.abort(g.rank, xfer.Errorf(xfer.ErrFault, "%w", err))
		}
		if err := s.syncStream(context.WithoutCancel(ctx), stream); err != nil { // the kernel depends on no other rank, so it ends
			return "", err
		}
	}
	return method, g.Barrier(ctx)
}

// syncStream waits for the work on a stream.
func (s *Symmetric) syncStream(ctx context.Context, stream cuda.Stream) error {
	g, d := s.group, s.buffer.driver
	var event cuda.Event
	err := d.CheckNotCapturing(stream)
	if err == nil {
		event, err = d.Record(stream)
	}
	if err == nil {
		err = cmp.Or(cuda.Await(ctx, d, event, pollTime), d.DestroyEvent(event))
	}
	if err != nil {
		return g.abort(g.rank, xfer.Errorf(xfer.ErrFault, "%w", err))
	} else if ctx.Err() != nil {
		return g.abort(g.rank, expired(ctx, "its stream did not finish"))
	}
	return nil
}

// verifyMulticast sums known numbers through a new multicast pointer.
func (g *Group) verifyMulticast(ctx context.Context, b *Buffer) error {
	b.noMulticast = nil
	probe, values := &Symmetric{group: g, buffer: b, offset: b.extent - probeSize, len: probeSize}, new([probeSize / 4]float32)
	var pinner runtime.Pinner
	pinner.Pin(values)
	defer pinner.Unpin()
	host, dev := hostmem.Addr(unsafe.Slice((*byte)(unsafe.Pointer(values)), probeSize)), b.Descs[0].Device
	for i := range values {
		values[i] = float32((g.rank + 1) * (i + 1))
	}
	filled := b.driver.Memcpy(dev, probe.Peer(g.rank), host, probeSize)
	_, err := probe.AllReduce(ctx, Float32, 0)
	err = cmp.Or(filled, err, b.driver.Memcpy(dev, host, probe.Peer(g.rank), probeSize))
	for i, sum := range values {
		if err == nil && sum != float32(g.Size()*(g.Size()+1)/2*(i+1)) {
			err = errors.New("a test sum through the multicast pointer came out wrong")
		}
	}
	return err
}
