package agent

import (
	"context"
	"errors"
	"os"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/alloc"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Buffer is registered memory from Alloc. It is valid until Free or Close.
type Buffer struct {
	memreg.List // one descriptor
	// Bytes is the memory itself, for DRAM. It starts zeroed; VRAM does not.
	Bytes []byte

	memory *alloc.Memory
}

// File is how another process on this host maps the buffer: see ShareFile. It is nil
// for VRAM that is not Shareable. It belongs to the buffer, and is closed with it.
func (b *Buffer) File() *os.File { return b.memory.File }

// Alloc returns n registered bytes of the kind that peers on this host reach
// fastest: they map it, with no system call or help from this process.
func (a *Agent) Alloc(kind memreg.Kind, n uint64, opts ...MemOption) (*Buffer, error) {
	var b *Buffer
	err := a.do("allocate", "", func() error {
		o := applyMemOptions(opts)
		allocate := alloc.New
		if o.shareable {
			allocate = alloc.NewShareable
		}
		m, err := allocate(kind, n, o.device)
		if err != nil {
			return err
		}
		made := &Buffer{List: memreg.List{Kind: kind, Descs: []memreg.Desc{m.Desc}}, Bytes: m.Bytes, memory: m}
		var prepare func(*memreg.Region)
		if kind == memreg.DRAM {
			prepare = func(r *memreg.Region) { backend.Share(r, m.File) }
		}
		if err := a.register(made.List, o, prepare); err != nil {
			m.Free()
			return err
		}
		a.memory.mu.Lock()
		defer a.memory.mu.Unlock()
		b, a.memory.buffers[made] = made, struct{}{}
		return nil
	})
	return b, err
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
			b.memory.Free()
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
