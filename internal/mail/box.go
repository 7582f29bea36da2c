package mail

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"

	"github.com/ferryxfer/ferry/internal/link"
)

// The frames of the notification protocol. Notifications are numbered from 1
// for the life of two incarnations. A sender keeps each until it is
// acknowledged, and sends it again on the next link; the receiver drops repeats.
const (
	kindStart = link.FirstUserKind + iota // ID: the oldest number still kept; a file: the sender's ring
	kindNotif                             // ID: its number
	kindAck                               // ID: the next number wanted; Method 1: the inbox is full
	kindBell                              // look in the ring
)

// maxMessage is the longest notification.
const maxMessage = 1 << 20

// Wire is the part of a link that a Box uses.
type Wire interface {
	Send(link.Frame)
	Local() bool
}

// Box is the traffic with one peer.
type Box struct {
	name  string
	inbox *Inbox
	tx    sender
	rx    struct { // guarded by inbox.mu
		wire    Wire
		ring    *ring
		next    uint64 // the number wanted
		acked   uint64 // the last next that the peer was told
		owed    int    // cost received since then
		newest  uint64 // this peer's latest entry in the inbox, counting from 1
		stalled bool
	}
}

// NewBox makes the box for a peer. Received is an earlier box's Received, or 0.
func NewBox(inbox *Inbox, name string, received uint64) *Box {
	b := &Box{name: name, inbox: inbox}
	b.rx.next = received + 1
	b.tx.first, b.tx.unsent, b.tx.next = 1, 1, 1
	return b
}

// Received is the number of the last notification that has arrived.
func (b *Box) Received() uint64 {
	b.inbox.mu.Lock()
	defer b.inbox.mu.Unlock()
	return b.rx.next - 1
}

// Attach starts using a link. Call it before the link starts reading, and Open after.
func (b *Box) Attach(w Wire) {
	b.inbox.mu.Lock()
	defer b.inbox.mu.Unlock()
	b.rx.wire, b.rx.acked, b.rx.owed = w, 0, 0
}

// Open sends all that the peer has not acknowledged over the attached link.
func (b *Box) Open(w Wire) {
	var r *ring
	var files []*os.File
	if w.Local() {
		// Without a ring, the socket carries everything.
		if made, f, err := newRing(); err == nil {
			r, files = made, []*os.File{f}
		}
	}
	b.tx.open(w, r, files)
}

// Detach stops using the link, after taking what is left in its ring.
func (b *Box) Detach() {
	b.tx.close()
	in := b.inbox
	in.mu.Lock()
	defer in.mu.Unlock()
	if b.rx.ring != nil {
		b.pull()
		b.rx.ring.unmap()
		in.rings = slices.DeleteFunc(in.rings, func(o *Box) bool { return o == b })
	}
	in.stalled = slices.DeleteFunc(in.stalled, func(o *Box) bool { return o == b })
	if b.rx.wire != nil {
		b.rx.wire.Send(link.Frame{Kind: kindAck, ID: b.rx.next})
	}
	b.rx.wire, b.rx.ring, b.rx.stalled = nil, nil, false
}

// Tick acknowledges what has arrived. Call it with each heartbeat.
func (b *Box) Tick() {
	b.inbox.mu.Lock()
	defer b.inbox.mu.Unlock()
	b.pull()
	if b.rx.owed > 0 {
		b.acknowledge()
	}
}

// Message handles a frame from the link w.
func (b *Box) Message(w Wire, f link.Frame) error {
	defer link.CloseFiles(f.Files...)
	if f.Kind == kindAck {
		return b.tx.acknowledged(f.ID, f.Method == 1)
	}
	b.inbox.mu.Lock()
	err, wakes := b.receive(w, f), b.inbox.parked > 0
	b.inbox.mu.Unlock()
	if wakes {
		runtime.Gosched() // the link may spin next, and the waiter is queued behind it
	}
	return err
}

func (b *Box) receive(w Wire, f link.Frame) error {
	in := b.inbox
	if b.rx.wire != w {
		return nil // the peer sends it again on the next link
	}
	b.pull()
	switch {
	case f.Kind == kindStart && b.rx.ring == nil:
		b.rx.next = max(b.rx.next, f.ID)
		if len(f.Files) == 1 {
			r, err := mapRing(f.Files[0])
			if err != nil {
				return err
			}
			b.rx.ring, in.rings = r, append(in.rings, b)
		}
		b.acknowledge()
	case f.Kind == kindNotif && f.ID <= b.rx.next:
		if len(f.Body) > maxMessage || b.rx.stalled && b.rx.owed > 2*window {
			return errors.New("a notification past the limits")
		}
		if f.ID == b.rx.next {
			b.deliver(f.Body)
		}
	case f.Kind != kindBell:
		return fmt.Errorf("an unexpected frame of kind %d, number %d", f.Kind, f.ID)
	}
	if b.rx.ring != nil && in.parked > 0 {
		b.rx.ring.armed.Store(true)
	}
	b.pull()
	return nil
}

// pull moves notifications from the ring to the inbox.
func (b *Box) pull() {
	r := b.rx.ring
	if r == nil || b.rx.stalled && b.rx.owed > 2*window {
		return
	}
	for range ringCells {
		msg, ok := r.get(b.rx.next)
		if !ok {
			break
		}
		b.deliver(msg)
	}
	// The writer looks only when it runs out of cells, so a late update is cheaper than a prompt one.
	if b.rx.next-r.next.Load() > ringCells/4 {
		r.next.Store(b.rx.next)
	}
}

func (b *Box) deliver(msg []byte) {
	b.inbox.push(b, msg)
	b.rx.next++
	if b.rx.owed += cost(msg); b.rx.owed >= window/16 {
		b.acknowledge()
	}
}

// acknowledge tells the peer what has arrived or, once, that the inbox is full.
func (b *Box) acknowledge() {
	switch {
	case b.rx.wire == nil || b.rx.stalled:
	case b.inbox.cost > inboxLimit:
		b.rx.stalled = true
		b.inbox.stalled = append(b.inbox.stalled, b)
		b.rx.wire.Send(link.Frame{Kind: kindAck, ID: b.rx.acked, Method: 1})
	default:
		b.rx.acked, b.rx.owed = b.rx.next, 0
		b.rx.wire.Send(link.Frame{Kind: kindAck, ID: b.rx.next})
	}
}
