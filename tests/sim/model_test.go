package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/plan"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/request"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// This file has what programs do with their agents, and what they may then rely on.

const blockSize = 4096

// block is an address at which memory is allocated, registered, deregistered and freed, again and again.
type block struct {
	addr       uint64
	allocation int      // counts the times that the address was reused
	registered []uint64 // the lengths of its registrations
	held       []uint64 // those whose deregistration failed
	busy       bool     // a deregistration is in progress
	safe       bool     // the agent has said that nothing can touch it
}

func (b *block) list(n uint64) memreg.List {
	return memreg.List{Descs: []memreg.Desc{{Addr: b.addr, Len: n}}}
}

func (a *agent) register(b *block, n uint64) {
	w := a.world
	w.mu.Lock()
	if b.safe {
		b.allocation, b.safe, b.held = b.allocation+1, false, nil
	}
	b.registered, b.held = append(b.registered, n), slices.DeleteFunc(b.held, func(held uint64) bool { return held == n })
	label := strconv.Itoa(b.allocation)
	w.mu.Unlock()
	must(a.regions.Register(registry.Registration{List: b.list(n), Label: label}))
}

// deregister repeats a call that failed or, if none has, drops a registration.
func (a *agent) deregister(b *block) {
	w, from := a.world, &b.held
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(b.held) == 0 {
		from = &b.registered
	}
	if len(*from) == 0 {
		return
	}
	n := (*from)[0]
	*from, b.busy = (*from)[1:], true
	a.async(func(ctx context.Context) {
		err := a.regions.Deregister(ctx, b.list(n))
		w.mu.Lock()
		defer w.mu.Unlock()
		w.logf("%v deregistered %#x+%d: %v", a, b.addr, n, err)
		if b.busy, b.safe = false, err == nil && len(b.registered) == 0; errors.Is(err, xfer.ErrHeld) {
			b.held = append(b.held, n)
		} else if err != nil {
			w.failf("a deregistration failed with %v", err)
		}
	})
}

func (a *agent) load(other *agent) error {
	md := &metadata.Metadata{Card: other.card, Token: other.card.Incarnation, Addrs: []string{other.card.Name}}
	must(other.regions.Describe(md, nil))
	_, err := a.peers.Load(md)
	a.world.mu.Lock()
	defer a.world.mu.Unlock()
	if err == nil && a.loaded[other.place] != other {
		a.loaded[other.place], a.linked[other.place] = other, false
	}
	return err
}

func (a *agent) fence(ctx context.Context, name string, posted int) error {
	err := a.peers.Fence(ctx, name)
	w := a.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.logf("%v fenced %s: %v", a, name, err); err == nil {
		a.fenced[name] = max(a.fenced[name], posted)
	}
	return err
}

// write is a request, with a notification.
type write struct {
	id         uint64
	posted     int // its place among all postings, from 1
	from, to   *agent
	block      *block
	allocation string // of the block, as the metadata has it
	step       time.Duration
	request    request.Request
	note       *note
	landed     bool
	ended      bool
	err        error
}

// note is a notification.
type note struct {
	id       int
	from, to *agent
	ordered  bool // it is not a request's
	sent     bool // so it must arrive, or be reported
	arrived  bool
}

func (w *world) newNote(from, to *agent) (*note, []byte) {
	n := &note{id: len(w.notes), from: from, to: to}
	w.notes = append(w.notes, n)
	return n, fmt.Appendf(nil, "%0*d", 1+n.id*n.id%700, n.id)
}

func (a *agent) notify(name string) (*note, error) {
	w := a.world
	p, err := a.peers.Find(name)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	n, msg := w.newNote(a, w.byID[p.Card.Incarnation])
	w.mu.Unlock()
	n.ordered = true
	n.sent, err = p.TryNotify(msg)
	return n, err
}

// makeWrite makes a request for one of a peer's blocks.
func (a *agent) makeWrite(name string, index int, opts ...xfer.Option) (*write, error) {
	w := a.world
	p, err := a.peers.FindLoaded(name)
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	to := w.byID[p.Card.Incarnation]
	x := &write{id: uint64(len(w.writes)), from: a, to: to, block: &to.blocks[index], step: w.duration(time.Microsecond, w.timeout/4)}
	var msg []byte
	x.note, msg = w.newNote(a, to)
	w.writes = append(w.writes, x)
	w.mu.Unlock()
	checked, err := a.requests.Check(p, memreg.DRAM, func(local, remote *region.Table) (*plan.Plan, error) {
		return plan.New(xfer.Write, memreg.List{Descs: []memreg.Desc{source.Slice(x.id, 1)}}, x.block.list(1), local, remote)
	})
	if err == nil {
		x.allocation = checked.Remote[0].Label
		err = x.request.Init(&a.requests, p, checked, append(opts, xfer.WithNotif(msg)))
	}
	if err != nil {
		x.end(err)
	}
	return x, err
}

func (x *write) post() error {
	w := x.from.world
	w.locked(func() {
		w.posts++
		x.posted = w.posts
		w.logf("%v posts write %d to %v", x.from, x.id, x.to)
	})
	if err := x.request.Post(nil); err != nil {
		x.end(err)
		return err
	}
	go func() {
		<-x.request.Done()
		_, err := x.request.Status()
		x.end(err)
	}()
	return nil
}

func (x *write) end(err error) {
	w := x.from.world
	w.mu.Lock()
	defer w.mu.Unlock()
	w.logf("write %d ended: %v", x.id, err)
	switch x.ended, x.err, x.note.sent = true, err, err == nil; {
	case x.from.killed:
	case err == nil && !x.landed:
		w.failf("write %d succeeded without landing", x.id)
	case errors.Is(err, xfer.ErrFenced) && !x.to.hasFenced[x.from.card.Name]:
		w.failf("write %d was fenced by nobody", x.id)
	case err != nil && xfer.KindOf(err) == "other":
		w.failf("write %d has an error of no kind: %v", x.id, err)
	}
}

func (w *world) writeOf(plan *backend.Plan) *write {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.writes[plan.Segments[0].Local-source.Addr]
}

// land is the moment at which a write changes its target's memory. It needs the world's lock.
func (w *world) land(x *write) {
	switch x.landed = true; {
	case x.to.killed:
	case x.posted <= x.to.fenced[x.from.card.Name]:
		w.failf("write %d landed after a fence", x.id)
	case x.block.safe:
		w.failf("write %d landed after a deregistration", x.id)
	case x.allocation != strconv.Itoa(x.block.allocation):
		w.failf("write %d landed in other memory at a reused address", x.id)
	case x.ended && !errors.Is(x.err, xfer.ErrUnconfirmed) && !x.from.killed:
		w.failf("write %d landed after it had ended with %v", x.id, x.err)
	}
}

// read takes an agent's notifications and events.
func (a *agent) read() {
	w := a.world
	var notes []int
	a.peers.Inbox.Take(func(_ string, msg []byte) {
		id, err := strconv.Atoi(string(msg))
		must(err)
		notes = append(notes, id)
	})
	events := a.peers.Events.Take()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, id := range notes {
		n := w.notes[id]
		if n.arrived || n.to != a || !n.sent || n.ordered && a.latest[n.from] > id {
			w.failf("%v got notification %d, which is a repeat, out of order, or not due: %+v", a, id, n)
		}
		if n.arrived = true; n.ordered {
			a.latest[n.from] = id
		}
	}
	for _, e := range events {
		w.logf("%v: %s %v %d %v", a, e.Peer, e.Kind, e.Count, e.Err)
		if e.Kind == xfer.NotifsLost {
			a.lost[e.Peer] += e.Count
		}
	}
}

// audit checks, once every agent has closed, that nothing is unaccounted for.
func (w *world) audit() {
	missing := map[*agent]map[string]int{}
	for _, a := range w.runs {
		a.read()
		missing[a] = map[string]int{}
	}
	for _, n := range w.notes {
		if to := n.to.card.Name; n.sent && !n.arrived && !n.from.killed {
			if missing[n.from][to]++; missing[n.from][to] > n.from.lost[to] {
				w.failf("notification %d from %v to %v neither arrived nor was reported", n.id, n.from, n.to)
			}
		}
	}
	for _, x := range w.writes {
		if x.posted > 0 && !x.ended {
			w.failf("write %d never ended", x.id)
		}
	}
	if len(w.sockets) > 0 {
		w.failf("%d sockets are still open", len(w.sockets))
	}
}
