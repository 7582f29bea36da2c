package agent

import (
	"context"
	"sync"

	"github.com/ferryxfer/ferry/xfer"
)

// maxEvents bounds the events of an application that never reads them.
const maxEvents = 4 * xfer.MaxPeers

type events struct {
	mu      sync.Mutex
	queue   []xfer.Event
	lost    int
	changed chan struct{}
	closed  bool
}

func (e *events) add(event xfer.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.queue) == maxEvents {
		e.queue, e.lost = e.queue[1:], e.lost+1
	}
	e.queue = append(e.queue, event)
	e.signal()
}

func (e *events) close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	e.signal()
}

func (e *events) signal() {
	if e.changed != nil {
		close(e.changed)
		e.changed = nil
	}
}

func (e *events) pop() (event xfer.Event, ok bool) {
	switch {
	case e.lost > 0:
		event, e.lost = xfer.Event{Kind: xfer.EventsLost, Count: e.lost}, 0
	case len(e.queue) > 0:
		event, e.queue = e.queue[0], e.queue[1:]
	default:
		return event, false
	}
	return event, true
}

// GetEvents returns the peers that have come up or gone down since the last call. It does not block.
func (a *Agent) GetEvents() (all []xfer.Event) {
	e := &a.events
	e.mu.Lock()
	defer e.mu.Unlock()
	for event, ok := e.pop(); ok; event, ok = e.pop() {
		all = append(all, event)
	}
	return all
}

// WaitEvent returns the next event.
func (a *Agent) WaitEvent(ctx context.Context) (xfer.Event, error) {
	for e := &a.events; ; {
		e.mu.Lock()
		event, ok := e.pop()
		if e.changed == nil {
			e.changed = make(chan struct{})
		}
		changed, closed := e.changed, e.closed
		e.mu.Unlock()
		if ok {
			return event, nil
		} else if closed {
			return event, wrap("wait for event", "", xfer.ErrClosed)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return event, wrap("wait for event", "", contextError(ctx))
		}
	}
}
