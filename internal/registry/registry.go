// Package registry holds an agent's own regions.
//
// A region is live from Register until it is dropped. It is then draining, while
// our transfers leave it and the peers that lease it let go, and is released when
// they all have. One that a peer has not let go of when the agent closes is held
// for ever: its memory is never freed.
//
// The lock of the live set guards the whole Registry. It is taken before the lock
// of the Mirror, of the set of lessees, and of any one Lessee. None is held while
// waiting for a transfer or a peer.
package registry

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/alloc"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Inspector knows about the kinds of memory.
type Inspector interface {
	// Admit checks that r is what it claims to be. Previous, if not nil, has just been admitted.
	Admit(r, previous *backend.Region) error
	// SameMemory reports whether two admitted VRAM regions, where they overlap, are the
	// same allocations, rather than one having been freed and the other put in its place.
	SameMemory(a, b *backend.Region) bool
	// Remappable reports whether the application can replace the memory behind an admitted VRAM region.
	Remappable(*backend.Region) bool
	// Remapped returns a test, for one pass over such regions, of whether it has, or has left none.
	Remapped() func(*backend.Region) bool
}

// Mirror follows the live regions, for an agent that is its own peer. Its methods must not block.
type Mirror interface {
	Added(*region.Region)
	Dropped(gens []uint64, liveAt uint64)
}

// Registry is safe for concurrent use.
type Registry struct {
	// Live is for reading, under its lock.
	Live region.Set

	inspector Inspector
	closing   context.Context
	timeout   time.Duration
	changed   chan struct{}

	seq   uint64 // rises with every change
	byGen map[uint64]*region.Region
	// repeats counts the further registrations of a live region, each of which takes a Deregister to undo.
	repeats  map[*region.Region]int
	draining region.Table
	drains   map[*region.Region]*drain
	// owed holds the ranges whose registration is gone, but for which a Deregister has yet to
	// succeed. True means that the next call is that one; false, that it is still waiting.
	owed    map[metadata.Range]bool
	buffers map[*alloc.Memory]struct{}
	watched map[*region.Region]struct{} // the live regions that are remappable
	mirror  Mirror

	lesseesMu sync.Mutex
	lessees   map[*Lessee]struct{}
	// closed ends the wait for lessees that have not let go.
	closed     chan struct{}
	background sync.WaitGroup
}

// New makes an empty registry. Its waits end with closing and, if their context has no deadline, after timeout.
func New(closing context.Context, timeout time.Duration, inspector Inspector) *Registry {
	return &Registry{
		inspector: inspector, closing: closing, timeout: timeout, changed: make(chan struct{}, 1), closed: make(chan struct{}),
		byGen: map[uint64]*region.Region{}, repeats: map[*region.Region]int{}, drains: map[*region.Region]*drain{},
		owed: map[metadata.Range]bool{}, buffers: map[*alloc.Memory]struct{}{}, lessees: map[*Lessee]struct{}{},
	}
}

// Seq rises with every change to the live regions, and with Touch.
func (g *Registry) Seq() uint64 {
	g.Live.RLock()
	defer g.Live.RUnlock()
	return g.seq
}

// Changed has one slot, which is filled when Seq rises.
func (g *Registry) Changed() <-chan struct{} { return g.changed }

// Touch raises Seq, for a change to some other part of the agent's metadata.
func (g *Registry) Touch() {
	g.Live.Lock()
	defer g.Live.Unlock()
	g.advance()
}

func (g *Registry) advance() {
	g.seq++
	select {
	case g.changed <- struct{}{}:
	default:
	}
}

// SetMirror gives m every live region, and from then on every change.
func (g *Registry) SetMirror(m Mirror) {
	g.Live.Lock()
	defer g.Live.Unlock()
	g.mirror = m
	for r := range g.Live.All() {
		m.Added(r)
	}
}

// Registration is memory to register.
type Registration struct {
	memreg.List
	Label string
	// Memory, if set, is the allocation that the list describes. The registry then owns it.
	Memory *alloc.Memory
	// Pin, if set, keeps the memory in place until it calls the function that it returns.
	Pin func() (unpin func())
}

// Register makes all of a list live, or none of it.
func (g *Registry) Register(reg Registration) error {
	regions, err := g.admit(reg)
	var unused []*region.Region
	defer func() { release(unused) }()
	g.Live.Lock()
	defer g.Live.Unlock()
	if n := g.Live.Len() + len(regions); err == nil && n > xfer.MaxRegions {
		err = tooManyRegions(n)
	}
	if err != nil {
		unused = regions
		return err
	}
	for _, r := range regions {
		live := g.insert(r)
		if live != r {
			unused = append(unused, r)
		}
		if reg.Pin != nil && !live.Pinned {
			live.Pinned = true
			live.OnRelease(reg.Pin())
		}
	}
	if reg.Memory != nil {
		g.buffers[reg.Memory] = struct{}{}
	}
	return nil
}

// admit returns the regions that it has admitted, even with an error.
func (g *Registry) admit(reg Registration) ([]*region.Region, error) {
	if len(reg.Label) > xfer.MaxName {
		return nil, xfer.Errorf(xfer.ErrLimit, "a label of %d bytes; the most is %d", len(reg.Label), xfer.MaxName)
	} else if len(reg.Descs) > xfer.MaxRegions {
		return nil, tooManyRegions(len(reg.Descs))
	}
	regions := make([]*region.Region, 0, len(reg.Descs))
	var previous *backend.Region
	for i, d := range reg.Descs {
		if d.Len == 0 {
			continue
		}
		r := new(region.Region)
		if r.Desc, r.Kind, r.Label = d, reg.Kind, reg.Label; reg.Memory != nil && r.Kind == memreg.DRAM {
			r.Shared, r.File = true, reg.Memory.File
		}
		var err error
		if d.Wraps() {
			err = xfer.Errorf(xfer.ErrInvalid, "it wraps around the address space")
		} else {
			err = g.inspector.Admit(&r.Region, previous)
		}
		if regions, previous = append(regions, r), &r.Region; err != nil {
			return regions, fmt.Errorf("descriptor %d (%v): %w", i, r, err)
		}
	}
	return regions, nil
}

func tooManyRegions(n int) error {
	return xfer.Errorf(xfer.ErrLimit, "%d regions; the most is %d", n, xfer.MaxRegions)
}

// insert returns r, or the live region that it repeats.
func (g *Registry) insert(r *region.Region) *region.Region {
	delete(g.owed, metadata.RangeOf(r.Kind, r.Desc)) // the next Deregister is for this registration
	old := g.Live.Exact(r.Kind, r.Desc)
	if old != nil && old.Label == r.Label && (r.Kind != memreg.VRAM || g.inspector.SameMemory(&old.Region, &r.Region)) {
		g.repeats[old]++
		return old
	}
	if r.Kind == memreg.VRAM {
		g.dropFreed(r)
	}
	g.advance()
	r.Gen = g.seq
	if g.add(r); r.Kind == memreg.VRAM && g.inspector.Remappable(&r.Region) {
		g.watch(r)
	}
	return r
}

func (g *Registry) add(r *region.Region) {
	g.byGen[r.Gen] = r
	g.Live.Insert(r)
	if g.mirror != nil {
		g.mirror.Added(r)
	}
}

// dropFreed drops the regions under r whose GPU memory the application freed
// without deregistering it. Peers still map the old memory, and would get its
// bytes for r's addresses. A late Deregister for them still succeeds.
func (g *Registry) dropFreed(r *region.Region) {
	for at := r.Addr; at < r.End(); {
		var old *region.Region
		for old = range g.Live.Overlapping(r.Kind, r.Slice(at-r.Addr, r.End()-at)) {
			break
		}
		switch {
		case old == nil:
			return
		case g.inspector.SameMemory(&old.Region, &r.Region):
			at = old.End()
			continue
		case old.Desc == r.Desc:
			g.repeats[r] += 1 + g.repeats[old]
		default:
			g.owe(metadata.RangeOf(old.Kind, old.Desc), true)
		}
		g.Live.Remove(old)
		g.drop([]*region.Region{old}, false)
	}
}

// Lookup appends the live regions of those generations.
func (g *Registry) Lookup(regions []*region.Region, gens []uint64) ([]*region.Region, error) {
	g.Live.RLock()
	defer g.Live.RUnlock()
	for _, gen := range gens {
		r := g.byGen[gen]
		if r == nil {
			return regions, xfer.Errorf(xfer.ErrStale, "a region has been deregistered")
		}
		regions = append(regions, r)
	}
	return regions, nil
}

func release(regions []*region.Region) {
	for _, r := range regions {
		r.Release()
	}
}
