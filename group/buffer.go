package group

import (
	"context"
	"os"
	"slices"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/alloc"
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

	memory *agent.Buffer // for VRAM, it is longer by probeSize
	driver cuda.Driver   // nil for DRAM
	extent uint64        // the size of the mapping, here and in every peer

	// The group's lock guards these.
	users   int  // the calls between acquire and release
	freeing bool // a Free is in progress

	// Rendezvous sets these.
	peers       []uint64
	multicast   uint64
	noMulticast error
	undo        []func() // unmaps them, last first
}

// probeSize is kept at the end of each GPU allocation, for the test of its multicast pointer.
const probeSize = 256

// Alloc returns n bytes of host memory, or of the memory of a GPU.
func (g *Group) Alloc(kind memreg.Kind, n uint64, device int) (*Buffer, error) {
	if n == 0 || n > 1<<46 {
		return nil, &RankError{g.rank, xfer.Errorf(xfer.ErrInvalid, "%d bytes of %v", n, kind)}
	}
	b, size := &Buffer{extent: n}, n
	var err error
	if kind == memreg.VRAM {
		if b.driver, err = cuda.Open(); err != nil {
			return nil, &RankError{g.rank, xfer.Errorf(xfer.ErrNotSupported, "%w", err)}
		}
		size += probeSize
		b.extent = alloc.ChunkSize(size)
	}
	if b.memory, err = g.agent.Alloc(kind, size, agent.OnDevice(device), agent.Shareable()); err != nil {
		return nil, &RankError{g.rank, err}
	}
	b.List, b.Bytes = b.memory.Slice(0, n), b.memory.Bytes
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed { // closing the agent frees the memory
		return nil, &RankError{g.rank, xfer.ErrClosed}
	}
	g.buffers[b] = struct{}{}
	return b, nil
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

// unmapPeers undoes Rendezvous. Nothing else may be using b.
func (b *Buffer) unmapPeers() {
	for _, undo := range slices.Backward(b.undo) {
		undo()
	}
	b.undo, b.peers = nil, nil
}

// acquire keeps Free and Close from unmapping b until release. It needs g.mu, and
// fails if either has begun.
func (g *Group) acquire(b *Buffer) error {
	if _, mine := g.buffers[b]; g.closed {
		return xfer.ErrClosed
	} else if !mine || b.freeing {
		return xfer.Errorf(xfer.ErrInvalid, "the buffer is not from this group's Alloc, or has been freed")
	}
	b.users++
	g.bufferUsers.Add(1)
	return nil
}

func (g *Group) release(b *Buffer) {
	g.mu.Lock()
	defer g.mu.Unlock()
	b.users--
	g.bufferUsers.Done()
}

// Free ends this member's use of a buffer, and of the peers' that it has mapped
// with it. The memory itself lasts until every member has done the same.
//
// It fails with ErrHeld while a transfer, a peer, another registration or one of
// the group's calls can touch the buffer. After an error b is still mapped: call again.
func (g *Group) Free(ctx context.Context, b *Buffer) error {
	if err := g.beginFree(b); err != nil {
		return &RankError{g.rank, err}
	}
	defer g.release(b)
	err := g.agent.Free(ctx, b.memory)
	if err == nil {
		b.unmapPeers()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if b.freeing = false; err != nil {
		return &RankError{g.rank, err}
	}
	delete(g.buffers, b)
	return nil
}

// beginFree acquires b for the caller alone.
func (g *Group) beginFree(b *Buffer) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, mine := g.buffers[b]; mine && b.users > 0 {
		return xfer.Errorf(xfer.ErrHeld, "by a Rendezvous, AllReduce, Broadcast or Free that is in progress")
	}
	err := g.acquire(b)
	if err == nil {
		b.freeing = true
	}
	return err
}
