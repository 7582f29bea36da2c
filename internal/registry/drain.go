package registry

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/internal/wait"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// drain is regions that were dropped together, until they are released.
type drain struct {
	regions []*region.Region
	Revocation
	released chan struct{}
	// holders counts each lessee's revocations that are unanswered. The registry's lock guards it.
	holders map[*Lessee]int
}

// drop starts the drain of regions that have left the live set. It needs the lock.
func (g *Registry) drop(regions []*region.Region, renewed bool) {
	gens, liveAt := make([]uint64, len(regions)), g.seq
	for i, r := range regions {
		gens[i] = r.Gen
		r.LiveAt.Store(liveAt)
		r.Gate.Close()
		delete(g.byGen, r.Gen)
		delete(g.repeats, r)
		delete(g.watched, r)
	}
	if g.advance(); g.mirror != nil {
		g.mirror.Dropped(gens, liveAt)
	}
	// In this order, since attachments and leases are added only from inside a gate.
	inUse := func(r *region.Region) bool { return r.Gate.Occupied() || r.NeedsRelease() }
	if !slices.ContainsFunc(regions, inUse) && !slices.ContainsFunc(g.allLessees(), func(l *Lessee) bool { return l.leasesAny(gens) }) {
		return
	}
	d := &drain{regions, Revocation{gens, liveAt, renewed}, make(chan struct{}), map[*Lessee]int{}}
	for _, r := range regions {
		g.draining.Insert(r)
		g.drains[r] = d
	}
	g.background.Go(func() { g.run(d) })
}

func (g *Registry) run(d *drain) {
	var holders sync.WaitGroup
	// Peers are told at once, so that they start nothing new. A lease that was
	// being granted then is found by the second look.
	g.revoke(d, &holders)
	for _, r := range d.regions {
		r.Gate.Shut()
	}
	g.revoke(d, &holders)
	if holders.Wait(); len(d.holders) > 0 {
		return // the registry has closed, and the regions are held
	}
	release(d.regions)
	g.Live.Lock()
	defer g.Live.Unlock()
	for _, r := range d.regions {
		g.draining.Remove(r)
		delete(g.drains, r)
	}
	close(d.released)
}

// revoke ends every lease on d's regions. Holders waits for the peers that could touch them unaided.
func (g *Registry) revoke(d *drain, holders *sync.WaitGroup) {
	for _, l := range g.allLessees() {
		leased, direct := d.Revocation, 0
		leased.Gens, direct = l.endLeases(d.Gens)
		if direct == 0 {
			// We check each of this peer's copies ourselves, so nothing depends on its answer.
			if len(leased.Gens) > 0 {
				g.background.Go(func() { _ = l.revoke(leased) })
			}
			continue
		}
		g.Live.Lock()
		d.holders[l]++
		g.Live.Unlock()
		holders.Go(func() {
			if !l.awaitRevocation(leased, direct) {
				return
			}
			g.Live.Lock()
			defer g.Live.Unlock()
			if d.holders[l]--; d.holders[l] == 0 {
				delete(d.holders, l)
			}
		})
	}
}

// drainsOver returns the drains that share an address with list. It needs the lock.
func (g *Registry) drainsOver(list memreg.List) (drains map[*drain]struct{}) {
	if g.draining.Len() == 0 {
		return nil
	}
	drains = map[*drain]struct{}{}
	for _, d := range list.Descs {
		for r := range g.draining.Aliasing(list.Kind, d) {
			if d.Len > 0 {
				drains[g.drains[r]] = struct{}{}
			}
		}
	}
	return drains
}

// await returns nil once the drains have ended. It needs the lock, which it releases meanwhile.
func (g *Registry) await(ctx context.Context, drains map[*drain]struct{}) error {
	if len(drains) == 0 {
		return nil
	}
	g.Live.Unlock()
	ctx, cancel := wait.Bounded(ctx, g.closing, g.timeout)
	defer cancel()
	for d := range drains {
		select {
		case <-d.released:
		case <-ctx.Done():
		}
	}
	g.Live.Lock()
	var holders []*Lessee
	unfinished := false
	for d := range drains {
		if g.drains[d.regions[0]] == d {
			holders, unfinished = slices.AppendSeq(holders, maps.Keys(d.holders)), true
		}
	}
	if !unfinished {
		return nil
	} else if len(holders) == 0 {
		return xfer.Errorf(xfer.ErrHeld, "by a transfer that is in progress in this agent: %w", context.Cause(ctx))
	}
	return xfer.Errorf(xfer.ErrHeld, "by %s: %w", namesOf(holders), context.Cause(ctx))
}
