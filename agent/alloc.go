package agent

import (
	"context"
	"errors"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Buffer is registered memory from Alloc. It is valid until Free or Close.
type Buffer struct {
	memreg.List // one descriptor
	// Bytes is the memory itself, for DRAM. It starts zeroed; VRAM does not.
	Bytes []byte

	free func()
}

// Alloc returns n registered bytes of the kind that peers on this host reach
// fastest: they map it, with no system call or help from this process.
func (a *Agent) Alloc(kind memreg.Kind, n uint64, opts ...MemOption) (*Buffer, error) {
	var b *Buffer
	err := a.do("allocate", "", func() error {
		o := applyMemOptions(opts)
		made, prepare, err := allocate(kind, n, o.device)
		if err != nil {
			return err
		}
		if err := a.register(made.List, o, prepare); err != nil {
			made.free()
			return err
		}
		a.memory.mu.Lock()
		defer a.memory.mu.Unlock()
		b, a.memory.buffers[made] = made, struct{}{}
		return nil
	})
	return b, err
}

func allocate(kind memreg.Kind, n uint64, device int) (b *Buffer, prepare func(*memreg.Region), err error) {
	if n == 0 || !kind.Valid() {
		return nil, nil, xfer.Errorf(xfer.ErrInvalid, "%d bytes of %v", n, kind)
	}
	b = &Buffer{List: memreg.List{Kind: kind, Descs: []memreg.Desc{{Len: n, Device: device}}}}
	if kind == memreg.DRAM {
		if total := hostmem.Total(); n > total {
			return nil, nil, xfer.Errorf(xfer.ErrLimit, "%d bytes, on a host that has %d", n, total)
		}
		mem, file, err := hostmem.NewShared(n)
		if err != nil {
			return nil, nil, xfer.Errorf(xfer.ErrLimit, "%w", err)
		}
		hostmem.Populate(mem)
		b.Bytes, b.Descs[0].Addr = mem, hostmem.Addr(mem)
		b.free = func() {
			hostmem.Unmap(mem)
			link.CloseFiles(file)
		}
		return b, func(r *memreg.Region) { backend.Share(r, file) }, nil
	}
	driver, err := cuda.Open()
	if err != nil {
		return nil, nil, xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	}
	addr, err := driver.Alloc(device, n)
	if err != nil {
		return nil, nil, xfer.Errorf(xfer.ErrFault, "%w", err)
	}
	b.Descs[0].Addr = addr
	b.free = func() { _ = driver.Free(device, addr) } // fails only if the context is dead
	return b, nil, nil
}

// Free deregisters b, as DeregisterMem does, and frees it. It fails if another
// registration covers part of b. After an error b is still allocated.
func (a *Agent) Free(ctx context.Context, b *Buffer) error {
	return a.do("free", "", func() error {
		m := &a.memory
		if err := m.checkFreeable(b); err != nil {
			return err
		}
		if err := a.deregister(ctx, b.List); err != nil && !errors.Is(err, xfer.ErrNotRegistered) {
			return err
		}
		m.mu.Lock()
		_, mine := m.buffers[b]
		delete(m.buffers, b)
		m.mu.Unlock()
		if mine {
			b.free()
		}
		return nil
	})
}

func (m *memory) checkFreeable(b *Buffer) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if _, mine := m.buffers[b]; !mine {
		return xfer.Errorf(xfer.ErrInvalid, "the buffer is not from this agent's Alloc, or has been freed")
	}
	own := m.table.Exact(b.Kind, b.Descs[0])
	for r := range m.table.Overlapping(b.Kind, b.Descs[0]) {
		if r != own || m.repeats[r] > 0 {
			return xfer.Errorf(xfer.ErrHeld, "by the registration of %v", r)
		}
	}
	return nil
}
