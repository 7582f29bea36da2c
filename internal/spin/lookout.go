package spin

import (
	"runtime"
	"time"
)

// Lookout is for a goroutine that a descriptor wakes, and that may then stay busy.
//
// The thread that runs it is the one that was watching all of the process's
// descriptors. Until the goroutine parks, no other takes its place, and every
// other socket waits for the runtime's check each 10 ms.
type Lookout struct{ left time.Duration }

// Patience is how long other sockets may wait for a goroutine that usually parks again sooner.
const Patience = 4 * Brief

// Woken notes that nobody may be watching.
func (l *Lookout) Woken() { l.left = Now() }

// Relieve has another thread watch, if d has passed since Woken.
func (l *Lookout) Relieve(d time.Duration) {
	if l.left != 0 && Now()-l.left >= d {
		l.left = 0
		runtime.Gosched() // this starts an idle thread, which finds no work and so watches
	}
}
