package gpu

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
)

// Page-locking takes about half a second a GiB, and makes memory resident. A
// large region is therefore locked in granules, as transfers come to use them.
const (
	// Granule is a huge page, and takes about a millisecond to lock.
	Granule = 2 << 20
	// lockWhole is the size up to which a region is locked at once.
	lockWhole = 64 << 20
	// MaxRun is the most granules that are locked in one call.
	MaxRun = 512

	// A request waits for its granules if they are at most this many times its size.
	// A sparser one is left to a staged route, and earns each granule that it
	// touches some credit. One that has earned its lock gets it in the background.
	sparsest  = 8
	minCredit = 64 << 10
	earned    = Granule / sparsest
)

// ErrCold passes over a route until the host memory that a plan touches has been page-locked.
const ErrCold = backend.Expected("this part of a large host region is not page-locked until it is used more")

// Run is consecutive granules of a region, numbered from the one that holds its first byte.
type Run struct{ First, Count uint32 }

// Pages is which granules of a large DRAM region are page-locked. A nil *Pages stands for all of them.
type Pages struct {
	region memreg.Desc // in its owner's addresses, as are all here
	// lock locks runs, and calls Mark for each.
	lock     func(context.Context, []Run) error
	lifetime context.Context // of locking in the background

	// ends is 0 for a granule that is not locked, and otherwise the end of the
	// driver's registration that holds it, which a copy engine cannot cross.
	ends    []atomic.Uint64
	credits []atomic.Uint32
	missing atomic.Int64
	ragged  atomic.Bool // a registration ends inside a granule
	failure atomic.Pointer[backend.Backoff]
}

// NewPages starts with no granule locked.
func NewPages(lifetime context.Context, region memreg.Desc, lock func(context.Context, []Run) error) *Pages {
	p := &Pages{region: region, lock: lock, lifetime: lifetime}
	n := p.granule(region.End()-1) + 1
	p.ends, p.credits = make([]atomic.Uint64, n), make([]atomic.Uint32, n)
	p.missing.Store(int64(n))
	return p
}

func (p *Pages) granule(addr uint64) uint32 { return uint32(addr/Granule - p.region.Addr/Granule) }

// Range is the part of the region that a run covers. It is empty if the run is not inside it.
func (p *Pages) Range(run Run) memreg.Desc {
	if uint64(run.First)+uint64(run.Count) > uint64(len(p.ends)) || run.Count == 0 {
		return memreg.Desc{}
	}
	start := (p.region.Addr/Granule + uint64(run.First)) * Granule
	end := min(start+uint64(run.Count)*Granule, p.region.End())
	start = max(start, p.region.Addr)
	return memreg.Desc{Addr: start, Len: end - start}
}

// Mark records that a run is locked, by registrations that end at those addresses, in order.
func (p *Pages) Mark(run Run, ends ...uint64) {
	for g := run.First; g < run.First+run.Count; g++ {
		part := p.Range(Run{g, 1})
		for len(ends) > 1 && ends[0] < part.End() {
			if ends[0] > part.Addr {
				p.ragged.Store(true)
			}
			ends = ends[1:]
		}
		if p.ends[g].CompareAndSwap(0, ends[0]) {
			p.missing.Add(-1)
		}
	}
}

// Lock locks runs now.
func (p *Pages) Lock(ctx context.Context, runs []Run) error {
	err := p.lock(ctx, runs)
	if err == nil {
		p.failure.Store(nil)
	} else if ctx.Err() == nil {
		p.failure.Store(new(cmp.Or(p.failure.Load(), new(backend.Backoff)).Next(err)))
	}
	return err
}

// extent is how many of n locked bytes at addr one copy engine call can take.
func (p *Pages) extent(addr, n uint64) uint64 {
	if p == nil {
		return n
	}
	return min(n, p.ends[p.granule(addr)].Load()-addr)
}

func (p *Pages) complete() bool { return p == nil || p.missing.Load() == 0 }

// HostSide is the DRAM at one end of a plan.
type HostSide struct {
	Plan *backend.Plan
	// PagesOf returns those of one of the side's regions.
	PagesOf func(*backend.Region) *Pages
}

// eachMissing calls f for each part of a segment that is in a granule that is not locked, until f returns false.
func (h HostSide) eachMissing(f func(p *Pages, granule uint32, bytes uint64) bool) {
	regions, remote := h.Plan.Local, h.Plan.LocalKind != memreg.DRAM
	if remote {
		regions = h.Plan.Remote
	}
	if !slices.ContainsFunc(regions, func(r *backend.Region) bool { return !h.PagesOf(r).complete() }) {
		return
	}
	var p *Pages
	last := -1
	for i := range h.Plan.Segments {
		s := &h.Plan.Segments[i]
		addr, index := s.Local, int(s.L)
		if remote {
			addr, index = s.Remote, int(s.R)
		}
		if index != last {
			p, last = h.PagesOf(regions[index]), index
		}
		for end := addr + s.Len; p != nil && addr < end; addr = addr&^(Granule-1) + Granule {
			if g := p.granule(addr); p.ends[g].Load() == 0 && !f(p, g, min(end, addr&^(Granule-1)+Granule)-addr) {
				return
			}
		}
	}
}

// Check is part of backend.Route's: it returns nil if all that the plan touches is locked.
func (h HostSide) Check() (err error) {
	h.eachMissing(func(p *Pages, _ uint32, _ uint64) bool {
		if err = backend.ErrUnprepared; p.failure.Load() != nil {
			err = p.failure.Load().Err()
		}
		return false
	})
	return err
}

// Prepare locks what the plan touches. Unless insist is set, it returns ErrCold for a plan that is too sparse for that.
func (h HostSide) Prepare(ctx context.Context, insist bool) error {
	touched, count := map[*Pages]map[uint32]uint64{}, uint64(0)
	h.eachMissing(func(p *Pages, g uint32, bytes uint64) bool {
		if touched[p] == nil {
			touched[p] = map[uint32]uint64{}
		}
		if touched[p][g] += bytes; touched[p][g] == bytes {
			count++
		}
		return true
	})
	if insist || count*Granule <= sparsest*h.Plan.Bytes {
		for p, granules := range touched {
			if err := p.Lock(ctx, runsOf(slices.Collect(maps.Keys(granules)))); err != nil {
				return err
			}
		}
		return nil
	}
	for p, granules := range touched {
		p.credit(granules)
	}
	return ErrCold
}

func (p *Pages) credit(touched map[uint32]uint64) {
	var due []uint32
	for g, bytes := range touched {
		amount := uint32(min(max(bytes, minCredit), earned))
		if total := p.credits[g].Add(amount); total >= earned && total-amount < earned {
			due = append(due, g)
		}
	}
	if len(due) == 0 {
		return
	}
	go func() {
		if p.Lock(p.lifetime, runsOf(due)) != nil {
			for _, g := range due {
				p.credits[g].Store(0)
			}
		}
	}()
}

// runsOf joins neighbours. It sorts its argument.
func runsOf(granules []uint32) (runs []Run) {
	slices.Sort(granules)
	for _, g := range granules {
		if last := len(runs) - 1; last >= 0 && runs[last].First+runs[last].Count == g && runs[last].Count < MaxRun {
			runs[last].Count++
		} else {
			runs = append(runs, Run{g, 1})
		}
	}
	return runs
}
