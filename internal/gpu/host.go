package gpu

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// ReachHost lets a GPU reach DRAM of this process until r is released.
func (e *Engine) ReachHost(r *backend.Region, ordinal int) error {
	d, err := e.Device(ordinal)
	if err != nil {
		return err
	}
	if reach, _ := d.Reach(r); reach != nil {
		return nil
	}
	reach, release, err := d.Pin(r.Desc, 0)
	return d.SetReach(r, reach, release, err)
}

// Pin makes a region reachable, which this process has mapped at its owner's
// addresses plus delta. It page-locks a small one now, and gives a large one Pages.
func (d *Device) Pin(r memreg.Desc, delta uint64) (*Reach, func(), error) {
	reach := &Reach{Link: PCIe, Delta: delta, Seamless: true, Detail: ", pinned host memory over PCIe"}
	a, _ := d.Driver.Allocation(r.Addr + delta) // an error means that it is not pinned
	if pinned := a.Type == cuda.Pinned && a.Base+a.Size >= r.End()+delta; pinned || r.Len <= lockWhole {
		ends, release, err := d.pin(r.Addr+delta, r.Len)
		reach.Seamless = len(ends) == 1
		return reach, release, err
	}
	l := &locker{device: d, delta: delta}
	l.pages = NewPages(context.Background(), r, l.lock)
	reach.Pages = l.pages
	return reach, l.release, nil
}

func (d *Device) pin(addr, n uint64) (ends []uint64, release func(), err error) {
	if ends, release, err = pin(d.Driver, d.Ordinal, addr, n); err != nil {
		err = fmt.Errorf("cannot page-lock %d bytes of host memory: %w", n, err)
	}
	return ends, release, err
}

// locker page-locks the granules of one region in this process.
type locker struct {
	device *Device
	delta  uint64
	pages  *Pages

	mu       sync.Mutex // held while a run is locked, so that the memory stays mapped
	unlocks  []func()
	released bool
}

func (l *locker) lock(ctx context.Context, runs []Run) error {
	for _, run := range runs {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err := l.lockRun(run); err != nil {
			return err
		}
	}
	return nil
}

func (l *locker) lockRun(run Run) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	part := l.pages.Range(run)
	if l.released {
		return xfer.ErrStale
	} else if part.Len == 0 {
		return errors.New("those pages are outside the region")
	}
	if l.pages.ends[run.First].Load() >= part.End() { // another request has locked it meanwhile
		return nil
	}
	ends, unlock, err := l.device.pin(part.Addr+l.delta, part.Len)
	if err != nil {
		return err
	}
	for i := range ends {
		ends[i] = min(ends[i]-l.delta, part.End())
	}
	l.unlocks = append(l.unlocks, unlock)
	l.pages.Mark(run, ends...)
	return nil
}

func (l *locker) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, unlock := range l.unlocks {
		unlock()
	}
	l.unlocks, l.released = nil, true
}

func (d *Device) pagesOf(r *backend.Region) *Pages { return d.reaches.Value(r).Pages }

// Check is backend.Route's for a plan that our GPUs would copy.
func (e *Engine) Check(plan *backend.Plan) error {
	return e.eachHostSide(plan, HostSide.Check)
}

// Lock is HostSide's Prepare, for a plan all of whose Needs have a Reach.
func (e *Engine) Lock(ctx context.Context, plan *backend.Plan, insist bool) error {
	return e.eachHostSide(plan, func(h HostSide) error { return h.Prepare(ctx, insist) })
}

// eachHostSide fails unless all of a plan's Needs have a Reach. It then calls f for each GPU that has yet to lock some of their pages.
func (e *Engine) eachHostSide(plan *backend.Plan, f func(HostSide) error) error {
	var scratch [8]*Device
	lazy := scratch[:0]
	err := e.Needs(plan, func(r *backend.Region, _ bool, ordinal int) error {
		d := e.Opened(ordinal)
		reach, err := d.Reach(r)
		if err == nil && !reach.Pages.complete() && (len(lazy) == 0 || lazy[len(lazy)-1] != d) {
			lazy = append(lazy, d)
		}
		return err
	})
	for i := 0; err == nil && i < len(lazy); i++ {
		err = f(HostSide{plan, lazy[i].pagesOfFunc})
	}
	return err
}
