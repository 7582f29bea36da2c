package request

import (
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/spin"
)

// Threads that poll in a loop take cores, and the Go runtime's processors, from
// the copies that they wait for. So while several do, each one that comes back to
// a posting that it has just seen in progress waits, for a moment, until one of the
// postings that it polls has ended. A poller with a core to itself never waits, nor
// does a thread that does other work between its polls, nor the first poll of a posting.
const (
	// tightGap is the longest pause within a polling loop. It covers a sleep of
	// zero, which Linux stretches by 50 µs.
	tightGap = 300 * time.Microsecond
	// crowdMemory is how long one sight of two pollers counts.
	crowdMemory = 5 * time.Millisecond
	// maxPause bounds one wait. The runtime may round it up to a millisecond.
	maxPause = 500 * time.Microsecond
	maxRound = 1024
)

// poller is what one thread has been polling. Threads that share a slot, and
// goroutines that share a thread, only cause a wait to be missed or cut short.
type poller struct {
	mu    sync.Mutex
	last  time.Duration     // when its latest poll returned
	round []<-chan struct{} // the ends of the postings that it has polled since it last waited
}

// Cores are shared by all agents, and so is this.
var polling struct {
	threads      [251]poller
	latest       atomic.Pointer[poller]
	waiting      atomic.Int32
	crowdedUntil atomic.Int64 // by spin.Now
}

// isCrowded reports whether pollers are in the way. On one core, a single one is.
func isCrowded(now time.Duration) bool {
	return int64(now) < polling.crowdedUntil.Load() || spin.Cores() == 1
}

func thisPoller() *poller { return &polling.threads[unix.Gettid()%len(polling.threads)] }

// noteEnd is called by a poll that finds the request ended. A thread that has
// just learned that is getting somewhere, so it starts a new round. It needs r.mu.
func (r *Request) noteEnd() {
	if r.polledEnd == r.posting {
		return
	}
	r.polledEnd = r.posting
	r.firstPoll.Store(0)
	if isCrowded(r.end) {
		p := thisPoller()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.round = p.round[:0]
	}
}

// pace is called by a poll that finds the request in progress, and reports whether it waited.
func (r *Request) pace() bool {
	now := spin.Now()
	crowded := isCrowded(now)
	if !crowded && r.newlyPolled(now) {
		return false
	}
	p := thisPoller()
	var end <-chan struct{}
	if crowded {
		end = r.Done()
	}
	p.mu.Lock()
	tight := now-p.last < tightGap
	if overlaps := polling.latest.Swap(p) != p || polling.waiting.Load() > 0; tight && overlaps {
		polling.crowdedUntil.Store(int64(now + crowdMemory))
	}
	p.last = now
	round := p.note(end, tight)
	p.mu.Unlock()
	if round == nil {
		return false
	}
	r.awaitAny(round)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.last = spin.Now()
	return true
}

// newlyPolled spares the shortest transfers the system call that identifies a thread.
func (r *Request) newlyPolled(now time.Duration) bool {
	first := time.Duration(r.firstPoll.Load())
	if first == 0 {
		r.firstPoll.Store(int64(now))
	}
	return first == 0 || now-first < spin.Brief
}

// note adds a posting's end to the round, and returns the round if that comes back to its start.
func (p *poller) note(end <-chan struct{}, tight bool) (complete []<-chan struct{}) {
	if len(p.round) > 0 && tight && p.round[0] == end {
		complete = slices.Clone(p.round)
	}
	if len(p.round) > 0 && (complete != nil || !tight || len(p.round) == maxRound || isClosed(p.round[0])) {
		p.round = p.round[:0]
	}
	if end != nil {
		p.round = append(p.round, end)
	}
	return complete
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// awaitAny spins and then parks, as Wait does, until one of the channels is closed or maxPause has passed.
func (r *Request) awaitAny(ends []<-chan struct{}) {
	polling.waiting.Add(1)
	defer polling.waiting.Add(-1)
	began := spin.Now()
	ended := spin.Until(min(r.job.Spin(), maxPause), func() bool { return r.poll() || slices.ContainsFunc(ends, isClosed) })
	left := maxPause - (spin.Now() - began)
	if ended || left <= 0 {
		return
	}
	limit := time.NewTimer(left)
	defer limit.Stop()
	cases := append(make([]reflect.SelectCase, 0, 4), reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(limit.C)})
	for _, end := range ends {
		cases = append(cases, reflect.SelectCase{Dir: reflect.SelectRecv, Chan: reflect.ValueOf(end)})
	}
	reflect.Select(cases)
}
