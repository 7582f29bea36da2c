package mail

import (
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
)

// The frames of the notification protocol. Notifications are numbered from 1 for
// the life of the sender's Box. It keeps each until it is acknowledged, and sends
// it again on the next link; the receiver takes only the number that it wants next.
const (
	kindStart = link.FirstUserKind + iota // ID: the oldest number still kept; a file: the sender's ring
	kindNotif                             // ID: its number
	// kindAck has the next number wanted as its ID. Method 1 means that the inbox is
	// full, and discards notifications until the next acknowledgement.
	kindAck
	kindBell // look in the ring
)

// ackDelay is how soon a sender learns that a notification has arrived, and so
// need not report it lost if we die. Answering each at once would double the packets.
const ackDelay = 5 * time.Millisecond

// maxMessage is the longest notification.
const maxMessage = 1 << 20

// Wire is the part of a link that a Box uses.
type Wire interface {
	Send(link.Frame)
	CarriesFiles() bool
}

// Box is the traffic with one peer.
//
// An agent may forget a peer that has no link, and make a new box when it
// returns. The two sides therefore exchange the IDs of their boxes with each link.
type Box struct {
	// ID differs from that of every other box of the inbox.
	ID uint64

	name  string
	inbox *Inbox
	tx    sender
	rx    struct { // guarded by inbox.mu
		remote   uint64 // the ID of the peer's box
		wire     Wire
		ring     *ring
		next     uint64 // the number wanted
		owed     int    // cost received since the last acknowledgement
		newest   uint64 // this peer's latest entry in the inbox, counting from 1
		stalled  bool   // the peer has been told that the inbox is full
		ackTimer *time.Timer
		ackDue   bool // ackTimer is running
	}
}

// NewBox makes the box for a peer.
func NewBox(inbox *Inbox, name string) *Box {
	b := &Box{ID: inbox.boxes.Add(1), name: name, inbox: inbox}
	b.tx.first, b.tx.unsent, b.tx.next = 1, 1, 1
	return b
}

// Attach starts using a link, which has yet to start reading, to the peer's box
// of that ID. It sends all that the peer has not acknowledged.
//
// If the peer has a new box, it cannot tell which of the notifications that went
// to the old one are repeats. They are dropped, and their number returned.
func (b *Box) Attach(w Wire, remote uint64) (lost int) {
	b.inbox.mu.Lock()
	forgotten := remote != b.rx.remote
	if b.rx.remote, b.rx.wire, b.rx.owed = remote, w, 0; forgotten {
		b.rx.next = 1
	}
	b.inbox.mu.Unlock()
	return b.tx.open(w, forgotten)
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
	if b.rx.stalled {
		in.stalled = slices.DeleteFunc(in.stalled, func(o *Box) bool { return o == b })
	}
	b.acknowledge()
	b.rx.wire, b.rx.ring, b.rx.stalled = nil, nil, false
}

// Tick acknowledges what has arrived. Call it with each heartbeat.
func (b *Box) Tick() {
	b.inbox.mu.Lock()
	defer b.inbox.mu.Unlock()
	b.rx.ackDue = false
	if b.pull(); b.rx.owed > 0 {
		b.acknowledge()
	}
}

// Message handles a frame from the link w.
func (b *Box) Message(w Wire, f link.Frame) error {
	defer link.CloseFiles(f.Files...)
	if f.Kind == kindAck {
		return b.tx.acknowledged(w, f.ID, f.Method == 1)
	}
	b.inbox.mu.Lock()
	err, wakes := b.receive(w, f), b.inbox.parked > 0
	schedule := b.rx.owed > 0 && !b.rx.ackDue
	if b.rx.ackDue = b.rx.ackDue || schedule; schedule && b.rx.ackTimer == nil {
		b.rx.ackTimer, schedule = time.AfterFunc(ackDelay, b.Tick), false
	}
	timer := b.rx.ackTimer
	b.inbox.mu.Unlock()
	if wakes {
		runtime.Gosched() // the link may spin next, and the waiter is queued behind it
	}
	if schedule { // last, since it may have to wake a thread
		timer.Reset(ackDelay)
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
	case f.Kind == kindNotif && len(f.Body) > maxMessage:
		return errors.New("a notification past the limit")
	case f.Kind == kindNotif && f.ID == b.rx.next:
		b.deliver(f.Body)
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
	if r == nil {
		return
	}
	for range ringCells {
		if msg, ok := r.get(b.rx.next); !ok || !b.deliver(msg) {
			break
		}
	}
	if r.next.Load() != b.rx.next {
		r.next.Store(b.rx.next)
	}
}

// deliver puts the wanted notification in the inbox, or tells the peer that it is full.
func (b *Box) deliver(msg []byte) bool {
	if b.rx.stalled {
		return false
	}
	if !b.inbox.push(b, msg) {
		b.rx.stalled, b.inbox.stalled = true, append(b.inbox.stalled, b)
		b.acknowledge()
		return false
	}
	b.rx.next++
	if b.rx.owed += cost(msg); b.rx.owed >= window/16 {
		b.acknowledge()
	}
	return true
}

// acknowledge tells the peer what has arrived, and whether the inbox is full.
func (b *Box) acknowledge() {
	ack := link.Frame{Kind: kindAck, ID: b.rx.next}
	if b.rx.stalled {
		ack.Method = 1
	}
	if b.rx.owed = 0; b.rx.wire != nil {
		b.rx.wire.Send(ack)
	}
}
