package registry

import (
	"maps"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/internal/region"
)

// An application may unmap GPU memory that is registered, and later map other memory
// at its addresses, as a model's sleep and wake do. Peers' mappings and NICs' keys
// would keep the old memory allocated, and go on giving its bytes.
//
// Such a region is renewed: another of the same generation takes its place, and it
// drains like any that is dropped. Requests move to the new one, here and at the
// peers. While nothing is mapped the new one's gate is closed, so they are stale.

// watch has r checked with every heartbeat from now on. It needs the lock.
func (g *Registry) watch(r *region.Region) {
	if g.watched == nil {
		g.watched = map[*region.Region]struct{}{}
		g.background.Go(g.watchAll)
	}
	g.watched[r] = struct{}{}
}

func (g *Registry) watchAll() {
	ticker := time.NewTicker(min(g.timeout/5, time.Second))
	defer ticker.Stop()
	for {
		select {
		case <-g.closed:
			return
		case <-ticker.C:
		}
		g.Live.RLock()
		regions := slices.Collect(maps.Keys(g.watched))
		g.Live.RUnlock()
		remapped := g.inspector.Remapped()
		for _, r := range regions {
			if remapped(&r.Region) {
				g.renew(r)
			}
		}
	}
}

func (g *Registry) renew(old *region.Region) {
	next := old.Clone()
	if g.inspector.Admit(&next.Region, nil) != nil {
		if old.Gate.Closed() {
			return
		}
		next.Gate.Close()
	}
	g.Live.Lock()
	defer g.Live.Unlock()
	if g.byGen[old.Gen] != old {
		return
	}
	repeats := g.repeats[old]
	g.Live.Remove(old)
	g.drop([]*region.Region{old}, true)
	g.add(next)
	if g.watch(next); repeats > 0 {
		g.repeats[next] = repeats
	}
}
