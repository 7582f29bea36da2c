package mail

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/wait"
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
	full                bool // the peer's inbox is
	eased               wait.Signal
}

func (s *sender) open(w Wire, forgotten bool) (lost int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if forgotten {
		lost = s.discard(s.furthest)
	}
	start := link.Frame{Kind: kindStart, ID: s.first}
	if s.wire, s.ringNext = w, s.first; w.CarriesFiles() {
		// Without a ring, the socket carries everything.
		if r, f, err := newRing(); err == nil {
			s.ring, start.Files = r, []*os.File{f}
			r.next.Store(s.first)
		}
	}
	w.Send(start)
	s.transmit()
	return lost
}

func (s *sender) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ring != nil { // it tells what had arrived even if the peer has died
		s.discard(min(s.ring.next.Load(), s.furthest))
		s.ring.unmap()
	}
	s.wire, s.ring, s.full = nil, nil, false
	s.rewind()
}

// rewind makes transmit start again at the oldest notification that is kept.
func (s *sender) rewind() { s.unsent, s.cursor, s.sentCost = s.first, s.head, 0 }

func (s *sender) at(offset int) []byte {
	return s.kept[offset+4:][:binary.LittleEndian.Uint32(s.kept[offset:])]
}

// transmit sends as much as the window allows.
func (s *sender) transmit() {
	for s.wire != nil && !s.full && s.unsent < s.next && s.sentCost < window {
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

// discard forgets the notifications before number upTo, and returns how many that was.
func (s *sender) discard(upTo uint64) (n int) {
	for ; s.first < upTo; s.first, n = s.first+1, n+1 {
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
	s.eased.Broadcast()
	return n
}

func (s *sender) acknowledged(w Wire, next uint64, full bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.wire != w {
		return nil
	} else if next > s.next {
		return errors.New("an acknowledgement of notifications that were never sent")
	}
	if s.discard(next); s.full && !full {
		s.rewind()
	}
	s.full = full
	s.transmit()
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
	if err := s.eased.Until(ctx, &s.mu, func() bool { return s.keptCost < window || s.full }); err != nil {
		return err
	}
	if s.keptCost >= window {
		return ErrFull
	}
	return nil
}

// fullPatience is how long Flush waits for a peer's application to make room.
const fullPatience = 250 * time.Millisecond

// Flush waits until every notification has been confirmed or given up, or none has been for
// patience. It reports whether the peer's inbox is full.
func (b *Box) Flush(patience time.Duration) bool {
	s := &b.tx
	s.mu.Lock()
	defer s.mu.Unlock()
	for advanced := true; advanced && s.first < s.next; {
		if s.ring != nil { // the peer looks there only when its application does
			s.wire.Send(link.Frame{Kind: kindBell})
		}
		first, full, limit := s.first, s.full, patience
		if full {
			limit = min(limit, fullPatience)
		}
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		advanced = s.eased.Until(ctx, &s.mu, func() bool { return s.first > first || s.full && !full }) == nil
		cancel()
	}
	return s.full
}

// Unconfirmed returns the number of notifications that are kept, and a mark that comes after them all.
func (b *Box) Unconfirmed() (n int, mark uint64) {
	b.tx.mu.Lock()
	defer b.tx.mu.Unlock()
	return int(b.tx.next - b.tx.first), b.tx.next
}

// GiveUp drops the unconfirmed notifications before a mark, and returns their number. There must be no link.
func (b *Box) GiveUp(mark uint64) int {
	b.tx.mu.Lock()
	defer b.tx.mu.Unlock()
	return b.tx.discard(min(mark, b.tx.next))
}
