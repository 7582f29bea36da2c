// Package alloc allocates the host and GPU memory that ferry hands to its users.
package alloc

import (
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Memory is one allocation. It is never freed by the garbage collector, since a
// device or a peer may still be using it.
type Memory struct {
	Kind memreg.Kind
	memreg.Desc
	// Bytes is the memory itself, for DRAM. It starts zeroed; VRAM does not.
	Bytes []byte
	// File is how another process maps the memory. DRAM always has one, and VRAM
	// if it is from NewShareable. Free closes it.
	File *os.File

	unmap func()
}

// maxVRAM is beyond any GPU, and keeps the rounding of a size from overflowing.
const maxVRAM = 1 << 46

// New allocates n bytes. Its errors wrap package xfer's sentinels.
//
// VRAM comes from cuMemAlloc, which works on every GPU and with GPUDirect, packs
// small allocations together and takes no descriptor.
func New(kind memreg.Kind, n uint64, device int) (*Memory, error) {
	return allocate(kind, n, device, (*Memory).allocPlain)
}

// NewShareable is New for memory that must have a File. VRAM is then one VMM
// chunk of ChunkSize(n) bytes, which can also be bound to a multicast object.
func NewShareable(kind memreg.Kind, n uint64, device int) (*Memory, error) {
	return allocate(kind, n, device, (*Memory).allocChunk)
}

// ChunkSize is how much VRAM NewShareable maps for n bytes.
func ChunkSize(n uint64) uint64 {
	return (n + cuda.ChunkGranularity - 1) &^ (cuda.ChunkGranularity - 1)
}

func allocate(kind memreg.Kind, n uint64, device int, allocVRAM func(*Memory, cuda.Driver) error) (*Memory, error) {
	m := &Memory{Kind: kind, Desc: memreg.Desc{Len: n, Device: device}}
	switch {
	case n == 0 || kind != memreg.DRAM && kind != memreg.VRAM:
		return nil, xfer.Errorf(xfer.ErrInvalid, "%d bytes of %v", n, kind)
	case kind == memreg.DRAM:
		if err := m.allocHost(); err != nil {
			return nil, xfer.Errorf(xfer.ErrLimit, "%w", err)
		}
		return m, nil
	}
	driver, err := cuda.Open()
	if err != nil {
		return nil, xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	}
	if n > maxVRAM {
		return nil, xfer.Errorf(xfer.ErrFault, "no GPU has %d bytes", n)
	}
	if err := allocVRAM(m, driver); err != nil {
		m.Free()
		return nil, xfer.Errorf(xfer.ErrFault, "%w", err)
	}
	return m, nil
}

func (m *Memory) allocHost() error {
	if total := hostmem.Total(); m.Len > total {
		return fmt.Errorf("%d bytes, on a host that has %d", m.Len, total)
	}
	mem, file, err := hostmem.NewShared(m.Len)
	if err != nil {
		return err
	}
	hostmem.Populate(mem)
	m.Addr, m.Bytes, m.File, m.unmap = hostmem.Addr(mem), mem, file, func() { hostmem.Unmap(mem) }
	return nil
}

func (m *Memory) allocPlain(driver cuda.Driver) (err error) {
	if m.Addr, err = driver.Alloc(m.Device, m.Len); err == nil {
		m.unmap = func() { _ = driver.Free(m.Device, m.Addr) } // fails only if the context is dead
	}
	return err
}

func (m *Memory) allocChunk(driver cuda.Driver) error {
	size := ChunkSize(m.Len)
	chunks, err := cuda.ReserveChunks(driver, m.Device, size)
	if err != nil {
		return err
	}
	m.Addr, m.unmap = chunks.Addr, chunks.Free
	if err := chunks.Append(size, func(addr uint64) error { return driver.CreateChunk(m.Device, addr, size, true) }); err != nil {
		return err
	}
	m.File, err = driver.ExportChunk(m.Device, m.Addr)
	return err
}

// Free unmaps the memory and closes File. The caller must know that no transfer
// can touch it. A second call does nothing, but two must not run at once.
func (m *Memory) Free() {
	if m.unmap == nil {
		return
	}
	m.unmap()
	m.unmap = nil
	_ = m.File.Close() // it may be nil, and nothing was written through it
}
