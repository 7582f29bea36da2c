package agent

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// departure is a set of regions on their way out.
type departure struct {
	done     chan struct{}
	needless bool // nothing had hold of the regions, so it was done at once

	mu      sync.Mutex
	holders map[*session]struct{} // empty while local transfers drain
	failed  bool                  // the agent closed before a holder let go
}

func newDeparture() *departure {
	return &departure{done: make(chan struct{}), holders: map[*session]struct{}{}}
}

// DeregisterMem undoes RegisterMem for the same descriptors. New transfers fail
// as stale at once. It returns nil when no transfer, ours or a peer's, can touch
// the regions again; memory that another registration covers stays reachable through that one.
//
// If ctx ends first, or Config.Timeout passes when ctx has no deadline, the error
// wraps ErrHeld and names who holds the memory. Keep it allocated, and call again.
func (a *Agent) DeregisterMem(ctx context.Context, list memreg.List) error {
	return a.do("deregister", "", func() error { return a.deregister(ctx, list) })
}

func (a *Agent) deregister(ctx context.Context, list memreg.List) error {
	departures, err := a.withdraw(list)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(departures, func(d *departure) bool { return d != nil && !d.needless }) {
		err = a.awaitDepartures(ctx, departures)
	}
	m := &a.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, d := range departures {
		if key := metadata.RangeOf(list.Kind, list.Descs[i]); err != nil && list.Descs[i].Len > 0 {
			m.leaving[key] = d
		} else {
			delete(m.leaving, key)
		}
	}
	return err
}

func (a *Agent) awaitDepartures(ctx context.Context, departures []*departure) (err error) {
	ctx, cancel := a.bounded(ctx, a.config.Timeout)
	defer cancel()
	for _, d := range departures {
		if d != nil && err == nil {
			err = d.wait(ctx)
		}
	}
	return err
}

// withdraw takes the regions out of the table, all or none, and returns for each
// descriptor the departure to wait for, if any.
func (a *Agent) withdraw(list memreg.List) ([]*departure, error) {
	m := &a.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	departures := make([]*departure, len(list.Descs))
	fresh := newDeparture()
	var removed, repeated []*memreg.Region
	for i, d := range list.Descs {
		earlier, retry := m.leaving[metadata.RangeOf(list.Kind, d)]
		switch r := m.table.Exact(list.Kind, d); {
		case d.Len == 0:
		case retry:
			departures[i] = earlier
		case r == nil:
			for _, r := range removed {
				m.table.Insert(r)
			}
			for _, r := range repeated {
				m.repeats[r]++
			}
			return nil, fmt.Errorf("descriptor %d (%v %v): %w; it must equal one that was registered", i, list.Kind, d, xfer.ErrNotRegistered)
		case m.repeats[r] > 0:
			m.repeats[r]--
			repeated = append(repeated, r)
		default:
			m.table.Remove(r)
			removed, departures[i] = append(removed, r), fresh
		}
	}
	if len(removed) > 0 {
		a.dismiss(fresh, removed)
	}
	return departures, nil
}

// dismiss starts the departure of regions that have left the table. It needs the memory's lock.
func (a *Agent) dismiss(d *departure, removed []*memreg.Region) {
	m := &a.memory
	gens := make([]uint64, len(removed))
	for i, r := range removed {
		gens[i] = r.Gen
		r.Gate.Close()
		delete(m.byGen, r.Gen)
		delete(m.repeats, r)
	}
	m.advance()
	var mirrors []*memreg.Region
	self := m.self
	if self != nil {
		mirrors = self.retire(gens)
	}
	if d.needless = len(mirrors) == 0 && a.unheld(removed, gens); d.needless {
		close(d.done)
		return
	}
	a.background.Go(func() {
		if self != nil {
			self.release(mirrors)
		}
		a.depart(d, removed, gens)
	})
}

// unheld reports whether no transfer, backend or peer has hold of regions whose gates are closed.
func (a *Agent) unheld(regions []*memreg.Region, gens []uint64) bool {
	return !slices.ContainsFunc(regions, (*memreg.Region).InUse) &&
		!slices.ContainsFunc(a.peers.sessions(), func(s *session) bool { return s.leasesAny(gens) })
}

// depart waits for every transfer to leave the regions, and then frees what the backends keep for them.
func (a *Agent) depart(d *departure, regions []*memreg.Region, gens []uint64) {
	defer close(d.done)
	// Leases are granted inside a region's gate, so after this there are no new ones.
	for _, r := range regions {
		r.Gate.Shut()
	}
	var holders sync.WaitGroup
	for _, s := range a.peers.sessions() {
		leased, direct := s.endLeases(gens)
		if direct == 0 {
			// We check each of this peer's copies ourselves, so there is only news to bring.
			if len(leased) > 0 {
				a.background.Go(func() { _ = s.revoke(leased, 0) })
			}
			continue
		}
		d.mu.Lock()
		d.holders[s] = struct{}{}
		d.mu.Unlock()
		holders.Go(func() {
			released := s.revoke(leased, direct) == nil || s.awaitRelease()
			d.mu.Lock()
			defer d.mu.Unlock()
			if d.failed = d.failed || !released; released {
				delete(d.holders, s)
			}
		})
	}
	holders.Wait()
	if d.failed {
		abandon(regions, nil)
		return
	}
	for _, r := range regions {
		r.Forget()
	}
}

func (d *departure) wait(ctx context.Context) error {
	select {
	case <-d.done:
		if !d.failed {
			return nil
		}
	case <-ctx.Done():
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var names []string
	for s := range d.holders {
		names = append(names, fmt.Sprintf("peer %q", s.peer.card.Name))
	}
	if len(names) == 0 {
		names = []string{"a transfer that is in progress in this agent"}
	}
	slices.Sort(names)
	return xfer.Errorf(xfer.ErrHeld, "by %s: %w", strings.Join(names, ", "), cmp.Or(context.Cause(ctx), xfer.ErrClosed))
}

// abandoned keeps memory alive that a peer may still write to after Close.
var abandoned struct {
	sync.Mutex
	regions []*memreg.Region
	buffers []*Buffer
}

func abandon(regions []*memreg.Region, buffers []*Buffer) {
	abandoned.Lock()
	defer abandoned.Unlock()
	abandoned.regions, abandoned.buffers = append(abandoned.regions, regions...), append(abandoned.buffers, buffers...)
}

// releaseMemory frees all regions and buffers when the agent closes, unless a
// peer still holds some. It returns the names of such peers.
func (a *Agent) releaseMemory() (holders []string) {
	m := &a.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	regions, buffers := slices.Collect(m.table.All()), slices.Collect(maps.Keys(m.buffers))
	m.table = memreg.Table{}
	m.init()
	if len(m.holders) > 0 {
		abandon(regions, buffers)
		return m.holders
	}
	for _, r := range regions {
		r.Gate.Close()
		r.Forget()
	}
	for _, b := range buffers {
		b.memory.Free()
	}
	return nil
}
