package mail

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"sync"

	"github.com/ferryxfer/ferry/internal/link"
)

// ErrFull means that the peer's inbox and our window are both full.
var ErrFull = errors.New("its inbox is full")

// sender is the sending half of a Box.
type sender struct {
	mu       sync.Mutex
	wire     Wire
	ring     *ring
	ringNext uint64 // the last value read from ring.next

	// kept holds notifications first to next-1, each behind a 32-bit length.
	// Those from unsent on, at kept[cursor:], have not gone over this link.
	kept                []byte
	head, cursor        int
	first, unsent, next uint64
	furthest            uint64 // the highest that unsent has been
	keptCost, sentCost  int
	full                bool          // the peer's inbox is
	changed             chan struct{} // if not nil, closed when any of the above eases
}

func (s *sender) open(w Wire, r *ring, files []*os.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wire, s.ring, s.ringNext = w, r, 0
	w.Send(link.Frame{Kind: kindStart, ID: s.first, Files: files})
	s.transmit()
	s.ease()
}

func (s *sender) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ring.unmap()
	s.wire, s.ring, s.full = nil, nil, false
	s.unsent, s.cursor, s.sentCost = s.first, s.head, 0
}

func (s *sender) at(offset int) []byte {
	return s.kept[offset+4:][:binary.LittleEndian.Uint32(s.kept[offset:])]
}

// transmit sends as much as the window allows.
func (s *sender) transmit() {
	for s.wire != nil && s.unsent < s.next && s.sentCost < window {
		msg := s.at(s.cursor)
		if s.ring != nil && s.unsent-s.ringNext >= ringCells {
			s.ringNext = s.ring.next.Load()
		}
		if s.ring != nil && len(msg) <= cellData && s.unsent-s.ringNext < ringCells {
			s.ring.put(s.unsent, msg)
			if s.ring.armed.Load() && s.ring.armed.Swap(false) {
				s.wire.Send(link.Frame{Kind: kindBell})
			}
		} else {
			s.wire.Send(link.Frame{Kind: kindNotif, ID: s.unsent, Body: msg})
		}
		s.unsent, s.cursor, s.sentCost = s.unsent+1, s.cursor+4+len(msg), s.sentCost+cost(msg)
		s.furthest = max(s.furthest, s.unsent)
	}
}

// discard forgets the notifications before number upTo.
func (s *sender) discard(upTo uint64) {
	for ; s.first < upTo; s.first++ {
		msg := s.at(s.head)
		s.head, s.keptCost = s.head+4+len(msg), s.keptCost-cost(msg)
		if s.first < s.unsent {
			s.sentCost -= cost(msg)
		}
	}
	s.unsent, s.cursor = max(s.unsent, s.first), max(s.cursor, s.head)
	if 2*s.head >= len(s.kept) {
		s.kept, s.cursor, s.head = s.kept[:copy(s.kept, s.kept[s.head:])], s.cursor-s.head, 0
		if len(s.kept) == 0 && cap(s.kept) > 64<<10 {
			s.kept = nil
		}
	}
	s.ease()
}

func (s *sender) ease() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

func (s *sender) acknowledged(next uint64, full bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if next > s.next {
		return errors.New("an acknowledgement of notifications that were never sent")
	}
	s.full = full
	s.discard(next)
	s.transmit()
	return nil
}

// await waits, with the lock held, until ready reports true.
func (s *sender) await(ctx context.Context, ready func() bool) error {
	for !ready() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if s.changed == nil {
			s.changed = make(chan struct{})
		}
		changed := s.changed
		s.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		s.mu.Lock()
	}
	return nil
}

// Put queues a copy of msg, and sends it if there is a link. It never blocks or
// refuses. It reports whether there was a link.
func (b *Box) Put(msg []byte) (linked bool) {
	b.tx.mu.Lock()
	defer b.tx.mu.Unlock()
	return b.tx.put(msg)
}

// Offer is Put, unless the window is used up.
func (b *Box) Offer(msg []byte) (taken, linked bool) {
	b.tx.mu.Lock()
	defer b.tx.mu.Unlock()
	taken = b.tx.keptCost < window
	return taken, taken && b.tx.put(msg)
}

func (s *sender) put(msg []byte) (linked bool) {
	s.kept = append(binary.LittleEndian.AppendUint32(s.kept, uint32(len(msg))), msg...)
	s.next++
	s.keptCost += cost(msg)
	s.transmit()
	return s.wire != nil
}

// Refusing reports whether the peer has stopped taking notifications.
func (b *Box) Refusing() bool {
	b.tx.mu.Lock()
	defer b.tx.mu.Unlock()
	return b.tx.full && b.tx.keptCost >= window
}

// AwaitRoom waits for the window to open. It fails with ErrFull if that has to
// wait for the peer's application.
func (b *Box) AwaitRoom(ctx context.Context) error {
	s := &b.tx
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.await(ctx, func() bool { return s.keptCost < window || s.full }); err != nil {
		return err
	}
	if s.keptCost >= window {
		return ErrFull
	}
	return nil
}

// Flush waits until every notification has been handed to a link, or given up.
func (b *Box) Flush(ctx context.Context) error {
	s := &b.tx
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.await(ctx, func() bool { return s.unsent == s.next })
}

// Unsent is the number of notifications that have never been handed to a link.
func (b *Box) Unsent() int {
	b.tx.mu.Lock()
	defer b.tx.mu.Unlock()
	return int(b.tx.next - max(b.tx.first, b.tx.furthest))
}

// GiveUp drops the unconfirmed notifications, unless there is a link, and returns their number.
func (b *Box) GiveUp() int {
	s := &b.tx
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.wire != nil {
		return 0
	}
	lost := int(s.next - s.first)
	s.discard(s.next)
	return lost
}
