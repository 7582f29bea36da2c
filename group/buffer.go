package group

import (
	"context"
	"os"
	"slices"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Buffer is registered memory that can become symmetric. It is valid until Free or Close.
type Buffer struct {
	memreg.List // one descriptor
	// Bytes is the memory itself, for DRAM.
	Bytes []byte

	driver cuda.Driver // nil for DRAM
	extent uint64      // with the probe and the rounding
	file   *os.File
	undo   []func()

	// Rendezvous sets these.
	peers       []uint64
	multicast   uint64
	noMulticast error
}

// probeSize is kept at the end of each allocation, for the test of its multicast pointer.
const probeSize = 256

// Alloc returns n bytes of host memory, or of the memory of a GPU.
func (g *Group) Alloc(kind memreg.Kind, n uint64, device int) (*Buffer, error) {
	if n == 0 || n > 1<<46 || !kind.Valid() {
		return nil, &RankError{g.rank, xfer.Errorf(xfer.ErrInvalid, "%d bytes of %v", n, kind)}
	}
	b := &Buffer{List: memreg.List{Kind: kind, Descs: []memreg.Desc{{Len: n, Device: device}}}, extent: n}
	err := b.allocate()
	if err == nil {
		err = g.agent.RegisterMem(b.List)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if err == nil && g.buffers == nil {
		err = xfer.ErrClosed
	}
	if err != nil {
		b.release()
		return nil, &RankError{g.rank, err}
	}
	g.buffers[b] = struct{}{}
	return b, nil
}

func (b *Buffer) allocate() (err error) {
	d := &b.Descs[0]
	if b.Kind == memreg.DRAM {
		b.Bytes, b.file, err = hostmem.NewShared(d.Len)
		d.Addr, b.undo = hostmem.Addr(b.Bytes), append(b.undo, func() { hostmem.Unmap(b.Bytes) })
	} else if b.driver, err = cuda.Open(); err != nil {
		return xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	} else {
		b.extent = (d.Len + probeSize + cuda.ChunkGranularity - 1) &^ (cuda.ChunkGranularity - 1)
		if d.Addr, err = b.mapChunk(func(addr uint64) error { return b.driver.CreateChunk(d.Device, addr, b.extent, true) }); err == nil {
			b.file, err = b.driver.ExportChunk(d.Device, d.Addr)
		}
	}
	if err != nil {
		return xfer.Errorf(xfer.ErrFault, "%w", err)
	}
	return nil
}

// mapChunk has f map GPU memory of the buffer's extent at a new address.
func (b *Buffer) mapChunk(f func(addr uint64) error) (uint64, error) {
	chunks, err := cuda.ReserveChunks(b.driver, b.Descs[0].Device, b.extent)
	if err != nil {
		return 0, err
	}
	b.undo = append(b.undo, chunks.Free)
	return chunks.Addr, chunks.Append(b.extent, f)
}

// mapPeer maps the file of a peer's buffer.
func (b *Buffer) mapPeer(f *os.File) (uint64, error) {
	if b.driver != nil {
		return b.mapChunk(func(addr uint64) error { return b.driver.ImportChunk(b.Descs[0].Device, addr, b.extent, f) })
	}
	mem, err := hostmem.MapShared(f, b.extent)
	b.undo = append(b.undo, func() { hostmem.Unmap(mem) })
	return hostmem.Addr(mem), err
}

func (b *Buffer) release() {
	for _, undo := range slices.Backward(b.undo) {
		undo()
	}
	_ = b.file.Close() // nothing was written through it
	b.undo, b.peers = nil, nil
}

// Free ends this member's use of a buffer, and of the peers' that it has mapped
// with it. The memory itself lasts until every member has done the same.
func (g *Group) Free(ctx context.Context, b *Buffer) error {
	g.mu.Lock()
	_, mine := g.buffers[b]
	delete(g.buffers, b)
	g.mu.Unlock()
	if !mine {
		return &RankError{g.rank, xfer.Errorf(xfer.ErrInvalid, "the buffer is not from this group's Alloc, or has been freed")}
	}
	err := g.agent.DeregisterMem(ctx, b.List)
	if err == nil {
		b.release()
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.buffers != nil {
		g.buffers[b] = struct{}{}
	}
	return &RankError{g.rank, err}
}
