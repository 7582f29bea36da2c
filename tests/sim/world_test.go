package sim

import (
	"context"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

var (
	seeds     = flag.Uint64("seeds", 1000, "how many seeds to run; a tenth under -short")
	firstSeed = flag.Uint64("first", 0, "the first of them")
)

func TestSimulation(t *testing.T) {
	count := *seeds
	if testing.Short() {
		count = (count + 9) / 10
	}
	var total tally
	for seed := *firstSeed; seed < *firstSeed+count && !t.Failed(); seed++ {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(seed)
			w.run()
			if total.add(w); len(w.failures) > 0 || count == 1 {
				t.Log(strings.Join(w.story, "\n"))
			}
			for _, failure := range w.failures {
				t.Errorf("seed %d: %s", seed, failure)
			}
		})
	}
	t.Logf("%d seeds: %+v", count, total)
}

// tally shows that the seeds did something.
type tally struct {
	runs, faults, writes, succeeded, notifications, reportedLost int
	hours                                                        float64
}

func (t *tally) add(w *world) {
	t.runs, t.faults, t.writes, t.hours = t.runs+len(w.runs), t.faults+w.faults, t.writes+w.posts, t.hours+time.Since(w.began).Hours()
	for _, x := range w.writes {
		if x.ended && x.err == nil {
			t.succeeded++
		}
	}
	for _, n := range w.notes {
		if n.arrived {
			t.notifications++
		}
	}
	for _, a := range w.runs {
		for _, n := range a.lost {
			t.reportedLost += n
		}
	}
}

// world is one seed's cluster. Only the script's goroutine draws from rng.
type world struct {
	rng     *rand.Rand
	began   time.Time
	timeout time.Duration
	longest time.Duration // of a fault
	order   []*place
	places  map[string]*place
	cables  [][]cable      // by the indices of the sender and the receiver
	pending sync.WaitGroup // faults that have yet to end, and agents that are closing

	mu            sync.Mutex
	runs          []*agent
	byID          map[link.ID]*agent
	sockets       []*socket
	writes        []*write
	notes         []*note
	posts, faults int
	story         []string
	failures      []string
}

func (w *world) logf(format string, args ...any) {
	w.story = append(w.story, fmt.Sprintf("%14.6f ", time.Since(w.began).Seconds())+fmt.Sprintf(format, args...))
}

func (w *world) failf(format string, args ...any) {
	w.failures = append(w.failures, fmt.Sprintf(format, args...))
	w.logf("FAILURE: "+format, args...)
}

// locked runs f with the lock.
func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

// duration is evenly spread over the orders of magnitude.
func (w *world) duration(least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), w.rng.Float64()))
}

func newWorld(seed uint64) *world {
	w := &world{rng: rand.New(rand.NewPCG(seed, 0)), began: time.Now(), places: map[string]*place{}, byID: map[link.ID]*agent{}}
	n := 2 + w.rng.IntN(3)
	if w.rng.IntN(20) == 0 {
		n = 5 + w.rng.IntN(16)
	}
	w.timeout = []time.Duration{time.Second, 10 * time.Second, time.Minute, 5 * time.Minute}[w.rng.IntN(4)]
	// Healthy links beat all through a fault, which is most of a seed's cost.
	w.longest = min(time.Hour, w.timeout*time.Duration(max(5, 360/(n*n-3))))
	hosts := 1 + w.rng.IntN(2*n)
	for i := range n {
		p := &place{index: i, name: fmt.Sprint("a", i), host: fmt.Sprint("host", w.rng.IntN(hosts))}
		w.order, w.places[p.name], w.cables = append(w.order, p), p, append(w.cables, make([]cable, n))
		for j := range n {
			w.cables[i][j].latency = w.duration(10*time.Microsecond, 5*time.Millisecond)
		}
	}
	return w
}

func (w *world) run() {
	for _, p := range w.order {
		w.start(p)
	}
	for range 90 + 6*len(w.order) {
		w.step()
		synctest.Wait()
		time.Sleep(w.duration(time.Microsecond, w.timeout<<w.rng.IntN(3)))
		synctest.Wait()
	}
	w.pending.Wait()
	w.converge()
	for _, p := range w.order {
		w.shutDown(p.current)
	}
	w.pending.Wait()
	synctest.Wait()
	w.audit()
}

// step does one thing, at one agent that is not paused, about one other.
func (w *world) step() {
	// Each talks mostly to its next two, so that pairs have a history even among twenty.
	from := w.rng.IntN(len(w.order))
	to := (from + 1 + w.rng.IntN(min(len(w.order)-1, 2))) % len(w.order)
	if w.rng.IntN(3) == 0 {
		from, to = to, from
	}
	a, other := w.order[from].current, w.order[to].current
	name, b := other.card.Name, w.rng.IntN(len(a.blocks))
	var paused, down, otherDown, busy, loaded bool
	w.locked(func() {
		paused, down, otherDown, busy, loaded = a.pauses > 0, a.closing, other.closing, a.blocks[b].busy, a.loaded[other.place] != nil
	})
	say := func(what string, more ...any) { w.locked(func() { w.logf("%v %s %v %v", a, what, other, more) }) }
	switch choice := w.rng.IntN(100); {
	case paused:
	case down && !a.listening():
		w.start(a.place)
	case down:
	case choice < 10 || choice < 40 && !loaded:
		if !otherDown {
			say("loads", a.load(other))
		}
	case choice < 40:
		var opts []xfer.Option
		if w.rng.IntN(8) == 0 {
			opts = append(opts, xfer.WithTimeout(w.duration(time.Millisecond, w.timeout)))
		}
		if x, err := a.makeWrite(name, b, opts...); err == nil {
			a.made = append(a.made, x)
		}
		if len(a.made) > 0 && choice < 34 { // some wait while the world changes
			i := max(0, len(a.made)-1-w.rng.IntN(2)*w.rng.IntN(len(a.made)))
			_ = a.made[i].post() // the model has the outcome
			a.made = slices.Delete(a.made, i, i+1)
		}
	case choice < 53:
		_, err := a.notify(name)
		say("notifies", len(w.notes)-1, err)
	case choice < 61:
		say("fences")
		posted := w.posts
		w.locked(func() { a.hasFenced[name] = true })
		a.async(func(ctx context.Context) { _ = a.fence(ctx, name, posted) }) // the model has the outcome
	case choice < 71 && !busy:
		a.deregister(&a.blocks[b])
	case choice < 79 && !busy:
		a.register(&a.blocks[b], blockSize>>w.rng.IntN(2))
	case choice < 83:
		if p, err := a.peers.Find(name); err == nil {
			say("invalidates")
			w.locked(func() { a.loaded[other.place] = nil })
			p.Invalidate()
		}
	default:
		w.fault(a, other, say)
	}
	if !down && !paused && w.rng.IntN(3) == 0 {
		a.read()
	}
}

func (w *world) fault(a, other *agent, say func(string, ...any)) {
	w.faults++
	out, back := &w.cables[a.place.index][other.place.index], &w.cables[other.place.index][a.place.index]
	sameHost, d := a.card.Host == other.card.Host, w.duration(time.Millisecond, w.longest)
	lasting := func(apply func(by int)) {
		w.locked(func() { apply(1) })
		w.pending.Go(func() {
			time.Sleep(d)
			w.locked(func() { apply(-1) })
		})
	}
	switch choice := w.rng.IntN(20); {
	case choice < 8 && !sameHost:
		cables := []*cable{out, back}[:1+min(1, w.rng.IntN(4))]
		say("is cut off from", d, len(cables), "ways")
		lasting(func(by int) {
			for _, c := range cables {
				c.cuts += by
				c.changed.Broadcast()
			}
		})
	case choice < 10 && !sameHost:
		perByte := w.duration(time.Microsecond, w.timeout/1000)
		say("is slow towards", d, perByte)
		lasting(func(by int) { out.perByte += time.Duration(by) * perByte })
	case choice < 13 && !sameHost:
		bothEnds := w.rng.IntN(2) == 0
		say("is reset by", bothEnds)
		w.locked(func() {
			for _, s := range w.sockets {
				if s.owner == a && s.other.owner == other || bothEnds && s.owner == other && s.other.owner == a {
					s.fail(syscall.ECONNRESET)
				}
			}
		})
	case choice < 17:
		say("pauses, unnoticed by", d)
		lasting(func(by int) {
			a.pauses += by
			a.resumed.Broadcast()
		})
	case choice < 19:
		say("is killed, unnoticed by")
		w.locked(func() {
			a.killed = true
			for _, s := range w.sockets {
				if s.owner == a {
					s.hangUp()
				}
			}
		})
		w.shutDown(a)
	default:
		say("closes, unnoticed by")
		w.shutDown(a)
	}
}

func (w *world) shutDown(a *agent) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !a.closing {
		a.closing = true
		w.pending.Go(a.close)
	}
}

// converge checks that, with the faults over, every pair of live agents works again and holds no more than it should.
func (w *world) converge() {
	time.Sleep(4 * w.timeout)
	var live []*agent
	for _, p := range w.order {
		if a := p.current; !a.closing {
			a.read()
			live = append(live, a)
		}
	}
	w.locked(func() { w.logf("the faults are over") })
	w.eachLoaded(live, func(a, owner *agent) {
		if a.linked[owner.place] { // the owner may have no way to dial, and a has made no call
			w.requireNotification(owner, a)
		}
	})
	w.eachLoaded(live, w.requireWrite)

	w.mu.Lock()
	defer w.mu.Unlock()
	sockets := map[[2]*agent]int{}
	for _, s := range w.sockets {
		// A link, and a lane each way. An attempt to dial a peer that has gone never gets a socket.
		if pair := [2]*agent{s.owner, s.other.owner}; s.owner.closing || s.other.owner.closing || sockets[pair] == 3 {
			w.failf("%v has a socket too many, to %v", s.owner, s.other.owner)
		} else {
			sockets[pair]++
		}
	}
	for _, a := range live {
		if n := int(a.conns.Load()); n > 2*(len(live)-1) {
			w.failf("%v has %d backend connections open", a, n)
		}
	}
}

func (w *world) eachLoaded(live []*agent, f func(a, owner *agent)) {
	for _, a := range live {
		for _, owner := range live {
			if a.loaded[owner.place] == owner {
				f(a, owner)
			}
		}
	}
}

// settle lets a few messages cross.
func settle() {
	time.Sleep(100 * time.Millisecond)
	synctest.Wait()
}

func (w *world) requireNotification(from, to *agent) {
	n, err := from.notify(to.card.Name)
	settle()
	if to.read(); err != nil || !n.arrived {
		w.locked(func() { w.failf("%v cannot notify %v: %v", from, to, err) })
	}
}

// requireWrite also shows that a fence spares what is posted right after it.
func (w *world) requireWrite(a, owner *agent) {
	owner.register(&owner.blocks[0], blockSize)
	w.locked(func() { owner.hasFenced[a.card.Name] = true })
	err := a.load(owner)
	if err == nil && w.rng.IntN(2) == 0 {
		err = owner.fence(context.Background(), a.card.Name, w.posts)
	}
	var x *write
	if err == nil {
		x, err = a.makeWrite(owner.card.Name, 0)
	}
	if err == nil {
		err = x.post()
	}
	if err == nil {
		<-x.request.Done()
		settle()
		owner.read()
		err = x.err
	}
	if err != nil || !x.note.arrived {
		w.locked(func() { w.failf("%v cannot write to %v and notify it: %v", a, owner, err) })
		return
	}
	w.requireNotification(owner, a)
}
