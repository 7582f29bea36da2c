package registry

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/ferryxfer/ferry/internal/alloc"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Deregister undoes one Register of each descriptor, of all or of none. It returns nil
// when nothing can touch those addresses through any registration that has been
// dropped, by this call or another. After ErrHeld, the same call only waits again.
func (g *Registry) Deregister(ctx context.Context, list memreg.List) error {
	g.Live.Lock()
	defer g.Live.Unlock()
	if err := g.withdraw(list); err != nil {
		return err
	}
	drains := g.drainsOver(list)
	for i := 0; i < len(list.Descs) && len(drains) > 0; i++ {
		if key := metadata.RangeOf(list.Kind, list.Descs[i]); !g.owed[key] {
			g.owe(key, false)
		}
	}
	err := g.await(ctx, drains)
	for _, d := range list.Descs {
		key := metadata.RangeOf(list.Kind, d)
		if _, unchanged := g.owed[key]; unchanged && err != nil { // and not registered again during the wait
			g.owed[key] = true
		} else {
			delete(g.owed, key)
		}
	}
	return err
}

func (g *Registry) withdraw(list memreg.List) error {
	var removed, repeated []*region.Region
	for i, d := range list.Descs {
		retry := g.owed[metadata.RangeOf(list.Kind, d)]
		switch r := g.Live.Exact(list.Kind, d); {
		case d.Len == 0 || retry || r == nil && g.draining.Exact(list.Kind, d) != nil:
		case r == nil:
			for _, r := range removed {
				g.Live.Insert(r)
			}
			for _, r := range repeated {
				g.repeats[r]++
			}
			return fmt.Errorf("descriptor %d (%v %v): %w; it must equal one that was registered", i, list.Kind, d, xfer.ErrNotRegistered)
		case g.repeats[r] > 0:
			g.repeats[r]--
			repeated = append(repeated, r)
		default:
			g.Live.Remove(r)
			removed = append(removed, r)
		}
	}
	if len(removed) > 0 {
		g.drop(removed, false)
	}
	return nil
}

// owe adds to g.owed. A program that never repeats its failed
// calls must not grow without bound, so past the limit on regions they are forgotten.
func (g *Registry) owe(key metadata.Range, due bool) {
	if len(g.owed) >= xfer.MaxRegions {
		clear(g.owed)
	}
	g.owed[key] = due
}

// Free deregisters an allocation, and frees it once nothing can touch it.
func (g *Registry) Free(ctx context.Context, m *alloc.Memory) error {
	if err := g.disown(ctx, m); err != nil {
		return err
	}
	m.Free()
	return nil
}

func (g *Registry) disown(ctx context.Context, m *alloc.Memory) error {
	g.Live.Lock()
	defer g.Live.Unlock()
	for { // anything may have been registered, dropped or freed during a wait
		if _, ours := g.buffers[m]; !ours {
			return xfer.Errorf(xfer.ErrInvalid, "the buffer is not from this agent's Alloc, or has been freed")
		}
		own := g.Live.Exact(m.Kind, m.Desc)
		for r := range g.Live.Aliasing(m.Kind, m.Desc) {
			if r != own || g.repeats[r] > 0 {
				return xfer.Errorf(xfer.ErrHeld, "by the registration of %v", r)
			}
		}
		if own != nil {
			g.Live.Remove(own)
			g.drop([]*region.Region{own}, false)
		}
		drains := g.drainsOver(memreg.List{Kind: m.Kind, Descs: []memreg.Desc{m.Desc}})
		if len(drains) == 0 {
			delete(g.buffers, m)
			delete(g.owed, metadata.RangeOf(m.Kind, m.Desc))
			return nil
		} else if err := g.await(ctx, drains); err != nil {
			return err
		}
	}
}

// held keeps memory alive that a peer may still write to after Close.
var held struct {
	sync.Mutex
	regions []*region.Region
	buffers []*alloc.Memory
}

// Close releases every region and frees every allocation. All of the agent's
// transfers must have ended. If a lessee has not, and could touch any of the
// memory, nothing is freed and the error wraps ErrHeld.
func (g *Registry) Close() error {
	close(g.closed)
	g.background.Wait()
	g.Live.Lock()
	defer g.Live.Unlock()
	regions := slices.AppendSeq(slices.Collect(g.Live.All()), g.draining.All())
	buffers := slices.Collect(maps.Keys(g.buffers))
	g.Live.Table, g.draining = region.Table{}, region.Table{}
	g.byGen, g.repeats, g.drains, g.buffers = nil, nil, nil, nil
	for _, r := range regions {
		r.Gate.Close()
	}
	if holders := slices.DeleteFunc(g.allLessees(), func(l *Lessee) bool { return !l.HoldsDirect() }); len(holders) > 0 {
		held.Lock()
		defer held.Unlock()
		held.regions, held.buffers = append(held.regions, regions...), append(held.buffers, buffers...)
		return xfer.Errorf(xfer.ErrHeld, "by %s, which did not answer", namesOf(holders))
	}
	release(regions)
	for _, m := range buffers {
		m.Free()
	}
	return nil
}

func namesOf(lessees []*Lessee) string {
	var names []string
	for _, l := range lessees {
		names = append(names, fmt.Sprintf("peer %q", l.name))
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ", ")
}
