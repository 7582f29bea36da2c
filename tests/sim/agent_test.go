package sim

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/request"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/internal/wait"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
)

// place is a name, and the host on which its runs follow each other.
type place struct {
	index   int
	name    string
	host    string
	current *agent
}

// agent is one run, put together as package agent does it. The world's lock guards the fields from killed on.
type agent struct {
	world *world
	place *place
	card  metadata.Card

	regions   *registry.Registry
	peers     *peer.Table
	requests  request.Engine
	ctx       context.Context
	stop      context.CancelFunc
	calls     gate.Gate
	accepting gate.Gate
	conns     atomic.Int32 // of the backends, that are open

	killed, closing bool
	pauses          int
	resumed         wait.Signal

	blocks [2]block
	made   []*write // and not yet posted
	// fenced is, by name, the number of writes that had been posted when a fence that has succeeded was called.
	fenced    map[string]int
	hasFenced map[string]bool
	loaded    map[*place]*agent
	linked    map[*place]bool // a link has come up since it was loaded
	lost      map[string]int  // notifications that were reported lost, by the peer's name
	latest    map[*agent]int  // the last notification from each sender
}

// source is the local memory of every write. A write's offset in it is its ID.
var source = memreg.Desc{Addr: 1 << 40, Len: 1 << 30}

// anything admits made-up addresses.
type anything struct{}

func (anything) Admit(_, _ *backend.Region) error     { return nil }
func (anything) Remappable(*backend.Region) bool      { return false }
func (anything) Remapped() func(*backend.Region) bool { return nil }
func (anything) SameMemory(_, _ *backend.Region) bool { return true }

// start begins a new run at a place.
func (w *world) start(p *place) {
	a := &agent{
		world: w, place: p, fenced: map[string]int{}, hasFenced: map[string]bool{}, loaded: map[*place]*agent{},
		linked: map[*place]bool{}, lost: map[string]int{}, latest: map[*agent]int{},
	}
	backends, err := route.Open(a.drivers(), backend.Env{})
	must(err)
	a.card = metadata.Card{
		Name: p.name, Started: time.Now().UnixNano(), Host: p.host, Process: fmt.Sprint(len(w.runs)), Backends: backends.Names(),
	}
	binary.LittleEndian.PutUint64(a.card.Incarnation[:], w.rng.Uint64())
	a.ctx, a.stop = context.WithCancel(context.Background())
	a.regions = registry.New(a.ctx, w.timeout, anything{})
	a.peers = peer.NewTable(peer.Config{
		Card: &a.card, Timeout: w.timeout, Log: slog.New(slog.DiscardHandler), Network: a, Backends: backends, Registry: a.regions,
		Clock: func(d time.Duration, f func()) *time.Timer {
			return time.AfterFunc(d, func() {
				a.whenRunning(func() {})
				f()
			})
		},
	})
	a.requests = request.Engine{Registry: a.regions, GPUs: new(gpu.Engine)}
	must(a.regions.Register(registry.Registration{List: memreg.List{Descs: []memreg.Desc{source}}}))
	for i := range a.blocks {
		a.blocks[i].addr = uint64(i+1) << 20
		a.register(&a.blocks[i], blockSize)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	p.current, w.runs, w.byID[a.card.Incarnation] = a, append(w.runs, a), a
}

func (a *agent) String() string { return a.card.Name + "/" + a.card.Process }

func (a *agent) listening() bool { return !a.killed && a.ctx.Err() == nil }

// whenRunning calls f, with the world's lock, once the agent is not paused. It does not if it has been killed.
func (a *agent) whenRunning(f func()) {
	w := a.world
	w.mu.Lock()
	defer w.mu.Unlock()
	if must(a.resumed.Until(context.Background(), &w.mu, func() bool { return a.pauses <= 0 })); !a.killed {
		f()
	}
}

// async runs a call that may block, as one that Close waits for.
func (a *agent) async(f func(context.Context)) {
	a.calls.Go(func() {
		ctx, cancel := wait.Bounded(context.Background(), a.ctx, a.world.timeout)
		defer cancel()
		f(ctx)
	})
}

// close follows package agent's order. After a kill it only frees the goroutines.
func (a *agent) close() {
	a.calls.Close()
	a.peers.Drain()
	a.world.mu.Lock() // so that nobody is handed a connection to it after this
	a.stop()
	a.world.mu.Unlock()
	a.calls.Shut()
	a.accepting.Shut()
	_ = a.peers.Close() // the events say the same
	if a.regions.Close() == nil {
		a.world.mu.Lock()
		defer a.world.mu.Unlock()
		for i := range a.blocks {
			a.blocks[i].safe = true
		}
	}
}
