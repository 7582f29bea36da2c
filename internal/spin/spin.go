// Package spin waits for events that are nearer than the cost of parking a thread.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Brief is about what parking and waking a thread costs.
const Brief = 50 * time.Microsecond

const yieldEvery = 3 * time.Microsecond

var (
	start    = time.Now()
	spinners atomic.Int32
	// Half of the cores stay free for whatever the spinners are waiting on.
	maxSpinners = int32(max(1, runtime.GOMAXPROCS(0)/2))
)

// Now reads the monotonic clock alone, at half the cost of time.Now.
func Now() time.Duration { return time.Since(start) }

// Time converts a reading of Now to a time.
func Time(now time.Duration) time.Time { return start.Add(now) }

// Until calls done until it reports true or d has passed, and returns its last
// answer. It gives up early when the process has enough spinners already.
func Until(d time.Duration, done func() bool) bool {
	if done() {
		return true
	}
	if d <= 0 {
		return false
	}
	defer spinners.Add(-1)
	if spinners.Add(1) > maxSpinners {
		return false
	}
	began := Now()
	for now, yielded := began, began; now-began < d; now = Now() {
		for range 4 {
			if done() {
				return true
			}
		}
		// The thread that we are waiting for may have been woken on this core.
		if now-yielded > yieldEvery {
			_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			yielded = now
		}
	}
	return false
}

// Nap sleeps for a sixteenth of the time already waited, between 10 µs and
// 10 ms, so that a poller adds little delay and costs little when the wait is long.
func Nap(waited time.Duration) {
	d := min(max(waited/16, 10*time.Microsecond), 10*time.Millisecond)
	if d >= time.Millisecond {
		time.Sleep(d)
		return
	}
	// The runtime's timers round up to about a millisecond.
	ts := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&ts, nil) // an interrupted nap is just shorter
}
