package agent

import (
	"fmt"
	"runtime"
	"sync"

	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// memory is the agent's own regions.
type memory struct {
	mu      sync.RWMutex
	table   memreg.Table
	byGen   map[uint64]*memreg.Region
	seq     uint64
	changed chan struct{} // one slot, filled when seq has risen
	// repeats counts the further registrations of a region, each of which takes a DeregisterMem to undo.
	repeats map[*memreg.Region]int
	// leaving holds deregistrations that outlasted their call, for its retry.
	leaving map[metadata.Range]*departure
	buffers map[*Buffer]struct{}
	self    *view // the regions again, as a peer's, once the agent has been its own
	// holders are the peers that did not let go when the agent closed.
	holders []string
}

func (m *memory) init() {
	m.byGen = map[uint64]*memreg.Region{}
	m.repeats = map[*memreg.Region]int{}
	m.leaving = map[metadata.Range]*departure{}
	m.buffers = map[*Buffer]struct{}{}
}

func (m *memory) advance() {
	m.seq++
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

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
	return a.do("register", "", func() error { return a.register(list, applyMemOptions(opts), nil) })
}

// RegisterBytes registers buf, and keeps it alive and in place until it is deregistered.
func (a *Agent) RegisterBytes(buf []byte, opts ...MemOption) (memreg.List, error) {
	o := applyMemOptions(opts)
	list := memreg.List{Kind: memreg.DRAM, Descs: []memreg.Desc{memreg.DescOf(buf)}}
	list.Descs[0].Device = o.device
	return list, a.do("register", "", func() error {
		return a.register(list, o, func(r *memreg.Region) {
			pinner := new(runtime.Pinner)
			pinner.Pin(&buf[0])
			r.Keep(pinner, true, pinner.Unpin)
		})
	})
}

// register calls prepare, if set, on each region before anything can use it.
func (a *Agent) register(list memreg.List, o memOptions, prepare func(*memreg.Region)) error {
	switch {
	case !list.Kind.Valid():
		return xfer.Errorf(xfer.ErrInvalid, "unknown memory kind %v", list.Kind)
	case len(o.label) > xfer.MaxName:
		return xfer.Errorf(xfer.ErrLimit, "a label of %d bytes; the most is %d", len(o.label), xfer.MaxName)
	case len(list.Descs) > xfer.MaxRegions:
		return tooManyRegions(len(list.Descs))
	}
	regions := make([]*memreg.Region, 0, len(list.Descs))
	var previous *memreg.Region
	for i, d := range list.Descs {
		if d.Len == 0 {
			continue
		}
		r := &memreg.Region{Desc: d, Kind: list.Kind, Label: o.label}
		if err := a.admit(r, previous); err != nil {
			return fmt.Errorf("descriptor %d (%v): %w", i, r, err)
		}
		regions, previous = append(regions, r), r
	}

	m := &a.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	if n := m.table.Len() + len(regions); n > xfer.MaxRegions {
		return tooManyRegions(n)
	}
	for _, r := range regions {
		delete(m.leaving, metadata.RangeOf(r.Kind, r.Desc)) // the next DeregisterMem is no retry
		old := m.table.Exact(r.Kind, r.Desc)
		if old != nil && old.Label == r.Label && (r.Kind == memreg.DRAM || a.host.GPUs.SameMemory(old, r)) {
			m.repeats[old]++
			continue
		}
		if prepare != nil {
			prepare(r)
		}
		if r.Kind == memreg.VRAM {
			a.evictFreed(r)
		}
		m.advance()
		r.Gen, m.byGen[m.seq] = m.seq, r
		m.table.Insert(r)
		if m.self != nil {
			m.self.mirror(r)
		}
	}
	return nil
}

// evictFreed withdraws the regions under r whose GPU memory the application freed
// without deregistering it. Peers still map the old memory, and would get its
// bytes for r's addresses. A region of exactly r's range can stay, since r hides it.
func (a *Agent) evictFreed(r *memreg.Region) {
	m := &a.memory
	for at := r.Addr; at < r.End(); {
		var old *memreg.Region
		for old = range m.table.Overlapping(r.Kind, r.Slice(at-r.Addr, r.End()-at)) {
			if old.Desc != r.Desc {
				break
			}
		}
		switch {
		case old == nil || old.Desc == r.Desc:
			return
		case a.host.GPUs.SameMemory(old, r):
			at = old.End()
		default:
			d := newDeparture()
			m.table.Remove(old)
			a.dismiss(d, []*memreg.Region{old})
			m.leaving[metadata.RangeOf(old.Kind, old.Desc)] = d // so that a late DeregisterMem succeeds
		}
	}
}

func tooManyRegions(n int) error {
	return xfer.Errorf(xfer.ErrLimit, "%d regions; the most is %d", n, xfer.MaxRegions)
}

// admit checks that r is what it claims to be.
func (a *Agent) admit(r, previous *memreg.Region) error {
	if r.Wraps() {
		return xfer.Errorf(xfer.ErrInvalid, "it wraps around the address space")
	}
	if r.Kind == memreg.VRAM {
		return a.host.GPUs.Admit(r, previous)
	}
	if err := hostmem.CheckReadable(r.Addr, r.Len); err != nil {
		return xfer.Errorf(xfer.ErrInvalid, "%w", err)
	}
	return nil
}

// lookup appends the regions of those generations.
func (m *memory) lookup(gens []uint64, regions []*memreg.Region) ([]*memreg.Region, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	for _, gen := range gens {
		r := m.byGen[gen]
		if r == nil {
			return regions, xfer.Errorf(xfer.ErrStale, "a region has been deregistered")
		}
		regions = append(regions, r)
	}
	return regions, nil
}
