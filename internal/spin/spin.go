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
	cores    = runtime.GOMAXPROCS(0)
	spinners atomic.Int32
	// Half of the cores stay free for whatever the spinners are waiting on.
	maxSpinners = int32(max(1, cores/2))
)

// Cores is how many threads can run at once. It is GOMAXPROCS at start-up, before libferry raises that.
func Cores() int { return cores }

// Spare is d on a host with cores to spare for polling while others copy, and otherwise zero.
func Spare(d time.Duration) time.Duration {
	if maxSpinners < 4 {
		return 0
	}
	return d
}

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
	return Insist(d, done)
}

// Insist is Until for a caller that does the awaited work as it polls, and so is never one too many.
func Insist(d time.Duration, done func() bool) bool {
	began := Now()
	for now, yielded := began, began; now-began < d; now = Now() {
		for range 4 {
			if done() {
				return true
			}
		}
		// The thread that we are waiting for may have been woken on this core.
		if now-yielded > yieldEvery {
			Yield()
			yielded = now
		}
	}
	return false
}

// Yield lets another thread have this core, if one is waiting for it.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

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
