// Package event queues the changes in an agent's connections until its program reads them.
package event

import (
	"context"
	"sync"

	"github.com/ferryxfer/ferry/internal/wait"
	"github.com/ferryxfer/ferry/xfer"
)

// maxEvents bounds the events of an application that never reads them.
const maxEvents = 4 * xfer.MaxPeers

// Queue takes no other lock while it holds its own. Its zero value is ready.
type Queue struct {
	mu      sync.Mutex
	events  []xfer.Event
	lost    int
	closed  bool
	changed wait.Signal
}

// Add appends an event. If the queue is full, the oldest makes way.
func (q *Queue) Add(event xfer.Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.events) == maxEvents {
		q.shift()
		q.lost++
	}
	q.events = append(q.events, event)
	q.changed.Broadcast()
}

func (q *Queue) shift() (oldest xfer.Event) {
	oldest, q.events[0] = q.events[0], xfer.Event{}
	q.events = q.events[1:]
	return oldest
}

// Close makes Wait fail once the queue is empty.
func (q *Queue) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.changed.Broadcast()
}

// pop needs a queue that is not empty.
func (q *Queue) pop() (event xfer.Event) {
	if q.lost == 0 {
		return q.shift()
	}
	event, q.lost = xfer.Event{Kind: xfer.EventsLost, Count: q.lost}, 0
	return event
}

// Take empties the queue.
func (q *Queue) Take() (all []xfer.Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.events) > 0 {
		all = append(all, q.pop())
	}
	return all
}

// Wait returns the next event.
func (q *Queue) Wait(ctx context.Context) (xfer.Event, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.changed.Until(ctx, &q.mu, func() bool { return len(q.events) > 0 || q.closed }) != nil {
		return xfer.Event{}, wait.Error(ctx)
	} else if len(q.events) == 0 {
		return xfer.Event{}, xfer.ErrClosed
	}
	return q.pop(), nil
}
