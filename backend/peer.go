package backend

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Peer is what a backend knows of the agent at the far end of a control link.
type Peer struct {
	Name string
	// Process identifies the peer's process; SameProcess means it is ours.
	Process     string
	SameProcess bool
	// NotLocal is nil if the link is a Unix socket, and otherwise says why it is not.
	NotLocal error
	// PID is the peer's process as our namespace numbers it, or 0 if it is not visible.
	PID int
	// Plaintext means that both agents have turned encryption off for TCP lanes.
	Plaintext bool
	// Context ends when the link goes down.
	Context context.Context
	Control Control

	fence   sync.RWMutex
	epoch   uint32
	mu      sync.Mutex
	watches map[*Watch]struct{}
}

// Control is the control link, as backends use it.
type Control interface {
	// Ask sends asks to the named backend's Grant, and calls each for every
	// answer: with the grant, or with the reason why it was refused. Its own
	// error is for the link or a stale region.
	Ask(ctx context.Context, backend string, asks []Ask, each func(i int, g Grant, refusal error)) error
	// OpenLane connects lane.Conn to the named backend's Accept, and returns its reply.
	OpenLane(ctx context.Context, backend string, lane *Lane) (reply []byte, err error)
	// Break takes the link down, which fails the peer's requests and makes it close its Conns.
	Break(cause error)
	// Own appends our own regions of those generations, or fails as stale.
	Own(gens []uint64, regions []*memreg.Region) ([]*memreg.Region, error)
}

// Admit runs touch, which copies to or from our memory for the peer, unless the
// peer posted that request before our latest fence.
func (p *Peer) Admit(epoch uint32, touch func() error) error {
	p.fence.RLock()
	defer p.fence.RUnlock()
	if epoch < p.epoch {
		return xfer.ErrFenced
	}
	return touch()
}

// Fence turns away requests from before epoch, and waits for the copies that Admit has let in.
func (p *Peer) Fence(epoch uint32) {
	p.fence.Lock()
	defer p.fence.Unlock()
	p.epoch = max(p.epoch, epoch)
}

// Watch measures how long something has gone without progress. It runs on the
// control link's heartbeat, so a backend needs no timers.
type Watch struct {
	// Quiet is called with each heartbeat that saw no progress. It must not block.
	Quiet func(d time.Duration)

	moved atomic.Bool
	quiet time.Duration
}

// Progress restarts the measurement.
func (w *Watch) Progress() {
	if !w.moved.Load() {
		w.moved.Store(true)
	}
}

// Watch starts w, and returns the function that stops it.
func (p *Peer) Watch(w *Watch) (stop func()) {
	w.Progress()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.watches == nil {
		p.watches = map[*Watch]struct{}{}
	}
	p.watches[w] = struct{}{}
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.watches, w)
	}
}

// Tick advances the watches. The agent calls it with each heartbeat.
func (p *Peer) Tick(interval time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for w := range p.watches {
		if w.quiet += interval; w.moved.Swap(false) {
			w.quiet = 0
		} else {
			// Progress came up to one interval before the tick that saw it.
			w.Quiet(w.quiet + interval)
		}
	}
}
