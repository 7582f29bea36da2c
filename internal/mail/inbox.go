// Package mail delivers notifications exactly once and in order, in bounded
// memory, across the control links that come and go between two agents.
package mail

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/internal/spin"
)

const (
	// overhead is what a notification costs beside its bytes.
	overhead = 64
	// inboxLimit is the cost of unread notifications at which no more are taken.
	inboxLimit = 64 << 20
	// window is the cost that a sender may have unacknowledged.
	window = 4 << 20
	// maxAlerts bounds the peers whose loss is waiting to be reported.
	maxAlerts = 4096
)

func cost(msg []byte) int { return overhead + len(msg) }

// Inbox holds an agent's unread notifications. Its lock also guards the
// receiving half of every Box, and is never held together with a sending half's.
type Inbox struct {
	boxes atomic.Uint64 // made so far

	mu      sync.Mutex
	queue   []entry
	head    int
	base    uint64 // the number of entries before queue[0]
	cost    int
	rings   []*Box // boxes with a ring to poll
	stalled []*Box // boxes that are owed an acknowledgement once there is room
	alerts  []alert
	parked  int
	wake    chan struct{}
	closed  error
}

// entry stands for count identical notifications in a row from one peer.
type entry struct {
	from  string
	msg   []byte
	count int
}

type alert struct {
	from string
	err  error
}

// NewInbox makes an empty inbox.
func NewInbox() *Inbox { return &Inbox{wake: make(chan struct{}, 1)} }

// push adds a copy of msg, unless there is no room.
func (in *Inbox) push(b *Box, msg []byte) bool {
	if i := int(b.rx.newest - in.base - 1); b.rx.newest > in.base && i >= in.head && bytes.Equal(in.queue[i].msg, msg) {
		in.queue[i].count++
		return true
	} else if in.cost >= inboxLimit {
		return false
	}
	in.queue = append(in.queue, entry{b.name, append(make([]byte, 0, len(msg)), msg...), 1})
	in.cost += cost(msg)
	b.rx.newest = in.base + uint64(len(in.queue))
	in.signal()
	return true
}

func (in *Inbox) signal() {
	if in.parked > 0 {
		select {
		case in.wake <- struct{}{}:
		default:
		}
	}
}

func (in *Inbox) empty() bool { return in.head == len(in.queue) }

func (in *Inbox) pop() (from string, msg []byte) {
	e := &in.queue[in.head]
	if e.count--; e.count > 0 {
		return e.from, bytes.Clone(e.msg)
	}
	from, msg = e.from, e.msg
	*e = entry{}
	in.cost -= cost(msg)
	if in.head++; 2*in.head >= len(in.queue) {
		in.queue = slices.Delete(in.queue, 0, in.head)
		in.base, in.head = in.base+uint64(in.head), 0
		if len(in.queue) == 0 && cap(in.queue) > 4096 {
			in.queue = nil
		}
	}
	if len(in.stalled) > 0 && in.cost <= inboxLimit/2 {
		for _, b := range in.stalled {
			b.rx.stalled = false
			b.acknowledge()
		}
		in.stalled = nil
	}
	return from, msg
}

func (in *Inbox) pull() {
	for _, b := range in.rings {
		b.pull()
	}
}

// Take passes unread notifications to f, in order, up to a bound on their
// memory. F must not call the inbox.
func (in *Inbox) Take(f func(from string, msg []byte)) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.pull()
	for taken := 0; !in.empty() && taken < inboxLimit; {
		from, msg := in.pop()
		taken += cost(msg)
		f(from, msg)
	}
}

// poll returns the next notification or, if there is none, the next alert.
func (in *Inbox) poll() (from string, msg []byte, ok bool, err error) {
	if in.empty() {
		in.pull()
	}
	switch {
	case !in.empty():
		from, msg = in.pop()
	case in.closed != nil:
		err = in.closed
	case len(in.alerts) > 0:
		from, err, in.alerts = in.alerts[0].from, in.alerts[0].err, in.alerts[1:]
	default:
		return "", nil, false, nil
	}
	if !in.empty() || in.closed != nil || len(in.alerts) > 0 {
		in.signal()
	}
	return from, msg, true, err
}

// Wait returns the next notification, or an alert, or the context's error.
func (in *Inbox) Wait(ctx context.Context) (from string, msg []byte, err error) {
	var ok bool
	spin.Until(spin.Brief, func() bool {
		in.mu.Lock()
		from, msg, ok, err = in.poll()
		in.mu.Unlock()
		return ok || ctx.Err() != nil
	})
	if ok {
		return from, msg, err
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	for {
		for _, b := range in.rings {
			b.rx.ring.armed.Store(true)
		}
		if from, msg, ok, err = in.poll(); ok {
			return from, msg, err
		}
		if ctx.Err() != nil {
			return "", nil, ctx.Err()
		}
		in.parked++
		in.mu.Unlock()
		select {
		case <-in.wake:
		case <-ctx.Done():
		}
		in.mu.Lock()
		in.parked--
	}
}

// Alert makes one Wait that finds no notification return err. It replaces any
// earlier alert about the same peer; a nil err only withdraws that.
func (in *Inbox) Alert(from string, err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.alerts = slices.DeleteFunc(in.alerts, func(a alert) bool { return a.from == from })
	if err != nil {
		in.alerts = append(in.alerts[max(0, len(in.alerts)+1-maxAlerts):], alert{from, err})
		in.signal()
	}
}

// Close makes Wait return err once all notifications have been read.
func (in *Inbox) Close(err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.closed = err
	in.signal()
}
