package sched

import (
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
)

// Stall measures how long a connection has gone without progress. It runs on
// the control link's heartbeat, so a mover needs no timers.
type Stall struct {
	since atomic.Uint32 // what has happened since the last heartbeat
	quiet time.Duration
}

const (
	restarted = 1 << iota
	progressed
)

func (s *Stall) note(event uint32) {
	if s.since.Load()&event == 0 {
		s.since.Or(event)
	}
}

// Progress notes that bytes have moved.
func (s *Stall) Progress() { s.note(progressed) }

// Restart starts the measurement again, for a wait that was not the peer's doing.
func (s *Stall) Restart() { s.note(restarted) }

// Tick is called with each heartbeat. It returns the time without Progress or
// Restart, and whether there has been Progress since the last Tick.
func (s *Stall) Tick(beat backend.Heartbeat) (quiet time.Duration, moved bool) {
	if since := s.since.Swap(0); since != 0 {
		s.quiet = beat.Interval // it came up to one interval ago
		return 0, since&progressed != 0
	}
	s.quiet += beat.Interval
	return s.quiet, false
}
