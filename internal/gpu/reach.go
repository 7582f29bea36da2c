package gpu

import (
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Link is what lies between a GPU and some memory.
type Link struct {
	GBps float64
	tuning
}

type tuning struct {
	// The kernel gets 1/share of the SMs: enough to fill the link, and no more.
	share, minBlocks int
	// A segment goes to a copy engine if it is the only one and longer than
	// inline, or if it is at least bulk, where a call of its own costs little.
	inline, bulk uint64
	// step is about 10 ms of copying.
	step uint64
}

// The links.
var (
	SameGPU = &Link{1500, tuning{share: 2, minBlocks: 8, inline: 8 << 20, bulk: 32 << 20, step: 8 << 30}}
	NVLink  = &Link{350, tuning{share: 6, minBlocks: 8, inline: 1 << 20, bulk: 16 << 20, step: 4 << 30}}
	PCIe    = &Link{50, tuning{share: 16, minBlocks: 4, bulk: 4 << 20, step: 512 << 20}}
)

// UsesKernel reports whether most of a plan goes through the kernel rather than a copy engine.
func (l *Link) UsesKernel(plan *backend.Plan) bool {
	if len(plan.Segments) == 1 {
		return plan.Bytes <= l.inline
	}
	return plan.Bytes < l.bulk*uint64(len(plan.Segments))
}

// Reach is how one GPU gets at one region.
type Reach struct {
	Delta uint64 // added to the owner's addresses
	Link  *Link
	// Seamless means that the driver sees the region as one allocation.
	Seamless bool
	// Peer means that the region is on another GPU of this process, the one numbered Ordinal.
	Peer    bool
	Ordinal int
	// Span is the allocations behind VRAM of this process.
	Span []cuda.Allocation
	// Pages is set for DRAM that is page-locked bit by bit.
	Pages *Pages
	// Detail describes the way, for Path.
	Detail string
}

// Reach returns what SetReach recorded: a reach, a recent failure, or backend.ErrUnprepared.
// The device may be nil, for one that has not been opened.
func (d *Device) Reach(r *backend.Region) (*Reach, error) {
	if d == nil {
		return nil, backend.ErrUnprepared
	}
	return d.reaches.Get(r)
}

// SetReach records the outcome of an attempt to reach r, as backend.Cache's Put does.
func (d *Device) SetReach(r *backend.Region, reach *Reach, release func(), err error) error {
	return d.reaches.Put(r, reach, release, err)
}

// Seamless reports whether a copy engine can cross a span. It can cross VMM chunks.
func Seamless(span []cuda.Allocation) bool {
	for _, a := range span {
		if a.Type != cuda.Chunk {
			return len(span) == 1
		}
	}
	return true
}

// Admit checks that r, which is not yet shared, is device memory of this
// process on the GPU that it names, and readies that GPU. Previous, if not nil,
// has just been admitted. Views of one allocation share a Reach.
func (e *Engine) Admit(r, previous *backend.Region) error {
	if previous != nil && previous.Device == r.Device {
		d := e.Opened(r.Device)
		if reach, _ := d.Reach(previous); len(reach.Span) == 1 &&
			(memreg.Desc{Addr: reach.Span[0].Base, Len: reach.Span[0].Size}).Contains(r.Addr, r.Len) {
			r.GPU = d.UUID
			return d.SetReach(r, reach, nil, nil)
		}
	}
	driver, err := cuda.Open()
	if err != nil {
		return xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	}
	span, err := cuda.Span(driver, r.Device, r.Addr, r.Len)
	if err != nil {
		return xfer.Errorf(xfer.ErrInvalid, "%w", err)
	}
	d, err := e.Device(r.Device)
	if err != nil {
		return xfer.Errorf(xfer.ErrFault, "%w", err)
	}
	r.GPU = d.UUID
	return d.SetReach(r, &Reach{Link: SameGPU, Seamless: Seamless(span), Span: span}, nil, nil)
}

// SameMemory reports whether two admitted regions, where they overlap, are the same
// allocations, rather than one having been freed and the other put in its place.
func (e *Engine) SameMemory(a, b *backend.Region) bool {
	within := func(r, other *backend.Region) []cuda.Allocation {
		reach, _ := e.Opened(r.Device).Reach(r)
		if reach == nil { // nothing is mapped there
			return nil
		}
		return slices.DeleteFunc(slices.Clone(reach.Span), func(a cuda.Allocation) bool {
			return !other.Overlaps(memreg.Desc{Addr: a.Base, Len: a.Size})
		})
	}
	return slices.Equal(within(a, b), within(b, a))
}

// Remappable reports whether an admitted region has VMM chunks, which the application can replace.
func (e *Engine) Remappable(r *backend.Region) bool {
	reach, _ := e.Opened(r.Device).Reach(r)
	return reach != nil && slices.ContainsFunc(reach.Span, func(a cuda.Allocation) bool { return a.Type == cuda.Chunk })
}

// Remapped returns a test of whether a region is no longer the memory that was
// admitted, if any was. It asks the driver once for all the views of an allocation.
func (e *Engine) Remapped() func(*backend.Region) bool {
	known := map[*Reach]bool{nil: true}
	return func(r *backend.Region) bool {
		d := e.Opened(r.Device)
		reach, _ := d.Reach(r)
		if _, asked := known[reach]; !asked {
			known[reach] = slices.ContainsFunc(reach.Span, func(a cuda.Allocation) bool { return d.Driver.Identity(a.Base) != a.ID })
		}
		return known[reach]
	}
}

// CheckMapped fails as stale if the application has unmapped the VMM chunk at an
// address of r. A kernel that touched it would kill the context.
func (e *Engine) CheckMapped(r *backend.Region, addr uint64) error {
	d := e.Opened(r.Device)
	if reach, _ := d.Reach(r); reach != nil && len(reach.Span) > 0 && reach.Span[0].Type == cuda.Chunk && d.Driver.Identity(addr) == 0 {
		return xfer.Errorf(xfer.ErrStale, "region %v is not mapped at present", r)
	}
	return nil
}
