package agent

import (
	"cmp"
	"context"
	"os"
	"runtime"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/alloc"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// A MemOption changes how memory is registered.
type MemOption func(*memOptions)

type memOptions struct {
	label     string
	device    int
	shareable bool
}

// WithLabel names the regions, so that peers can find them with RemoteList.
func WithLabel(label string) MemOption { return func(o *memOptions) { o.label = label } }

// OnDevice sets the Device of memory from Alloc or RegisterBytes. The default is 0.
func OnDevice(device int) MemOption { return func(o *memOptions) { o.device = device } }

// Shareable gives VRAM from Alloc a File, as DRAM always has. It then takes a
// multiple of 2 MiB, and a GPU that has CUDA's virtual memory API.
func Shareable() MemOption { return func(o *memOptions) { o.shareable = true } }

func applyMemOptions(opts []MemOption) (o memOptions) {
	for _, opt := range opts {
		opt(&o)
	}
	return o
}

// RegisterMem lets transfers use the memory in list, all of it or none. Ranges
// may overlap, nest or repeat earlier ones. The memory must stay allocated until
// DeregisterMem has succeeded. For Go memory, use RegisterBytes.
func (a *Agent) RegisterMem(list memreg.List, opts ...MemOption) error {
	return a.do("register", "", func() error {
		if err := a.backends.CheckKind(list.Kind); err != nil {
			return err
		}
		return a.regions.Register(registry.Registration{List: list, Label: applyMemOptions(opts).label})
	})
}

// RegisterBytes registers buf, and keeps it alive and in place until it is deregistered.
func (a *Agent) RegisterBytes(buf []byte, opts ...MemOption) (memreg.List, error) {
	o := applyMemOptions(opts)
	list := memreg.List{Kind: memreg.DRAM, Descs: []memreg.Desc{memreg.DescOf(buf)}}
	list.Descs[0].Device = o.device
	return list, a.do("register", "", func() error {
		return a.regions.Register(registry.Registration{List: list, Label: o.label, Pin: func() func() {
			pinner := new(runtime.Pinner)
			pinner.Pin(&buf[0])
			return pinner.Unpin
		}})
	})
}

// DeregisterMem undoes RegisterMem for the same descriptors. Requests that other
// registrations cover go on working, and the rest fail as stale from now on. It
// returns nil when no transfer, ours or a peer's, can touch those addresses
// through any registration that has been dropped.
//
// If ctx ends first, or Config.Timeout passes when ctx has no deadline, the error
// wraps ErrHeld and names who holds the memory. Keep it allocated, and call again.
func (a *Agent) DeregisterMem(ctx context.Context, list memreg.List) error {
	return a.do("deregister", "", func() error { return a.regions.Deregister(ctx, list) })
}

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
func (a *Agent) Alloc(kind memreg.Kind, n uint64, opts ...MemOption) (b *Buffer, err error) {
	err = a.do("allocate", "", func() error {
		o, allocate := applyMemOptions(opts), alloc.New
		if o.shareable {
			allocate = alloc.NewShareable
		}
		m, err := allocate(kind, n, o.device)
		if err != nil {
			return err
		}
		list := memreg.List{Kind: kind, Descs: []memreg.Desc{m.Desc}}
		if err := a.regions.Register(registry.Registration{List: list, Label: o.label, Memory: m}); err != nil {
			m.Free()
			return err
		}
		b = &Buffer{List: list, Bytes: m.Bytes, memory: m}
		return nil
	})
	return b, err
}

// Free deregisters b, as DeregisterMem does, and frees it. It fails with ErrHeld
// if another registration covers part of b. After an error b is still allocated.
func (a *Agent) Free(ctx context.Context, b *Buffer) error {
	return a.do("free", "", func() error { return a.regions.Free(ctx, cmp.Or(b, new(Buffer)).memory) })
}

// inspector implements registry.Inspector.
type inspector struct {
	*gpu.Engine
	backends route.Backends
}

func (in inspector) Admit(r, previous *backend.Region) error {
	switch r.Kind {
	case memreg.VRAM:
		return in.Engine.Admit(r, previous)
	case memreg.DRAM:
		if err := hostmem.CheckReadable(r.Addr, r.Len); err != nil {
			return xfer.Errorf(xfer.ErrInvalid, "%w", err)
		}
		return nil
	}
	err := in.backends.StoreOf(r.Kind).Register(r)
	if err != nil && len(xfer.KindsOf(err)) == 0 {
		return xfer.Errorf(xfer.ErrInvalid, "%w", err)
	}
	return err
}
