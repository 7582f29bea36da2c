package gpu

import (
	"fmt"
	"slices"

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
func (l *Link) UsesKernel(plan *xfer.Plan) bool {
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
	// Detail describes the way, for Path.
	Detail string
}

// Reach returns what SetReach recorded: a reach, or the reason why there is
// none. It returns neither if nothing has been tried.
func (d *Device) Reach(r *memreg.Region) (*Reach, error) {
	if d == nil {
		return nil, nil
	}
	switch kept := r.Kept(d).(type) {
	case *Reach:
		return kept, nil
	case error:
		return nil, kept
	}
	return nil, nil
}

// SetReach records the outcome of an attempt to reach r. Release, which may be
// nil, runs when r is forgotten.
func (d *Device) SetReach(r *memreg.Region, reach *Reach, release func(), err error) {
	if err != nil {
		r.Keep(d, err, nil)
	} else {
		r.Keep(d, reach, release)
	}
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
func (e *Engine) Admit(r, previous *memreg.Region) error {
	if previous != nil && previous.Device == r.Device {
		d := e.Opened(r.Device)
		if reach, _ := d.Reach(previous); len(reach.Span) == 1 &&
			(memreg.Desc{Addr: reach.Span[0].Base, Len: reach.Span[0].Size}).Contains(r.Addr, r.Len) {
			r.GPU = d.UUID
			d.SetReach(r, reach, nil, nil)
			return nil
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
	d.SetReach(r, &Reach{Link: SameGPU, Seamless: Seamless(span), Span: span}, nil, nil)
	return nil
}

// SameMemory reports whether two admitted regions, where they overlap, are the same
// allocations, rather than one having been freed and the other put in its place.
func (e *Engine) SameMemory(a, b *memreg.Region) bool {
	within := func(r, other *memreg.Region) []cuda.Allocation {
		reach, _ := e.Opened(r.Device).Reach(r)
		return slices.DeleteFunc(slices.Clone(reach.Span), func(a cuda.Allocation) bool {
			return !other.Overlaps(memreg.Desc{Addr: a.Base, Len: a.Size})
		})
	}
	return slices.Equal(within(a, b), within(b, a))
}

// ReachHost lets a GPU reach DRAM of this process, by page-locking it until r is forgotten.
func (e *Engine) ReachHost(r *memreg.Region, ordinal int) error {
	d, err := e.Device(ordinal)
	if err != nil {
		return err
	}
	if reach, err := d.Reach(r); reach != nil || err != nil {
		return err
	}
	reach, release, err := d.Pin(r.Addr, r.Len)
	d.SetReach(r, reach, release, err)
	return err
}

// Pin page-locks n bytes of this process's host memory.
func (d *Device) Pin(addr, n uint64) (*Reach, func(), error) {
	parts, release, err := pin(d.Driver, d.Ordinal, addr, n)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot page-lock %d bytes of host memory: %w", n, err)
	}
	return &Reach{Link: PCIe, Seamless: parts == 1, Detail: ", pinned host memory over PCIe"}, release, nil
}
