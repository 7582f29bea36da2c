package gpu

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/xfer"
)

const (
	// maxPieces is the longest list of one launch. A longer one takes several,
	// each filled while the one before runs.
	maxPieces  = 64 << 10
	ringPieces = 2 * maxPieces
	flagBytes  = 4096
	queueBytes = flagBytes + ringPieces*uint64(unsafe.Sizeof(cuda.Entry{}))

	// maxSteps keeps the driver's queue from filling, which would block a launch.
	maxSteps = 64
)

// queue is a stream and the work that waits for it. Work goes to the GPU in
// steps, each a kernel launch or a copy that ends by writing its number to flag.
type queue struct {
	stream  cuda.Stream
	device  *Device
	flag    *atomic.Uint32
	ring    []cuda.Entry // pinned: the lists of the launches in flight
	arrived uint64

	// due is the flag value at which there is something to do, plus 1<<32; or 0.
	due atomic.Uint64

	mu             sync.Mutex
	issued, landed uint32 // step numbers
	steps          [maxSteps]step
	ringHead       int
	load           float64 // the steps in flight, as fractions of the largest step
	waiting        taskList
	args           cuda.Args

	// Only the engine's poller uses these.
	stuckAt    uint64
	stuckSince time.Duration
}

type step struct {
	task      *task
	ringStart int
	load      float64
}

func (q *queue) open(d *Device, pinned, arrived uint64) (err error) {
	q.device, q.arrived = d, arrived
	q.flag = (*atomic.Uint32)(hostmem.Pointer(pinned))
	q.ring = unsafe.Slice((*cuda.Entry)(hostmem.Pointer(pinned+flagBytes)), ringPieces)
	if q.stream, err = d.Driver.NewStream(d.Ordinal); err != nil {
		return err
	}
	// Zero the counter, and launch once: the first launch is slow, and may wait
	// for the whole device, which would deadlock with a stream held for a request.
	clear(hostmem.Bytes(pinned, flagBytes))
	if err := d.Driver.Copy(q.stream, cuda.Copy{Piece: cuda.Piece{Src: pinned, Dst: arrived, Len: 4}}, pinned, 0); err != nil {
		return err
	}
	q.args = cuda.Args{Arrived: arrived, Flag: pinned, Team: 32}
	return d.Driver.Gather(q.stream, 1, &q.args)
}

// submit queues t, and issues one step of it if nothing is ahead.
func (q *queue) submit(t *task) {
	q.mu.Lock()
	q.waiting.push(t)
	q.advance(1)
}

func (q *queue) poll() {
	if due := q.due.Load(); due != 0 && int32(q.flag.Load()-uint32(due)) >= 0 && q.mu.TryLock() {
		q.advance(maxSteps)
	}
}

// advance retires steps and issues up to budget new ones. It releases q.mu.
func (q *queue) advance(budget int) {
	var ended taskList
	if q.landed != q.issued {
		q.retire(q.flag.Load(), nil, &ended)
	}
	for ; budget > 0 && q.waiting.first != nil; budget-- {
		t := q.waiting.first
		if t.err == nil {
			t.err = t.batch.Owner.Aborted()
		}
		if t.err == nil && !q.issue(t) {
			break
		}
		if t.err != nil || len(t.rest) == 0 {
			q.waiting.pop()
			if t.issuedAll = true; t.running == 0 {
				ended.push(t)
			}
		}
	}
	switch {
	case budget == 0 && q.waiting.first != nil:
		q.due.Store(1<<32 | uint64(q.landed))
	case q.landed != q.issued:
		q.due.Store(1<<32 | uint64(q.landed+1))
	default:
		q.due.Store(0)
	}
	q.mu.Unlock()
	ended.finish()
}

func (q *queue) retire(upTo uint32, fault error, ended *taskList) {
	for int32(upTo-q.landed) > 0 {
		q.landed++
		s := &q.steps[q.landed%maxSteps]
		t := s.task
		q.load, s.task = q.load-s.load, nil
		if fault != nil {
			t.err = fault
		}
		if t.running--; t.running == 0 && t.issuedAll {
			ended.push(t)
		}
	}
}

// checkFault asks the driver about a stream that has not moved for a while. A
// faulted context never writes the flag.
func (q *queue) checkFault() {
	due := q.due.Load()
	if now := spin.Now(); due != q.stuckAt {
		q.stuckAt, q.stuckSince = due, now
		return
	} else if due == 0 || now-q.stuckSince < 20*time.Millisecond {
		return
	}
	q.stuckAt = 0
	if err := q.device.Driver.StreamError(q.stream); err != nil {
		var ended taskList
		q.mu.Lock()
		q.retire(q.issued, xfer.Errorf(xfer.ErrFault, "%w", err), &ended)
		q.flag.Store(q.issued)
		q.advance(maxSteps)
		ended.finish()
	}
}

// room returns n free, contiguous entries of the ring, or nil.
func (q *queue) room(n int) []cuda.Entry {
	if q.landed == q.issued {
		q.ringHead = 0
		return q.ring[:n]
	}
	tail := q.steps[(q.landed+1)%maxSteps].ringStart
	if q.ringHead >= tail && q.ringHead+n > len(q.ring) && n < tail {
		q.ringHead = 0
	}
	if end := q.ringHead + n; q.ringHead >= tail && end <= len(q.ring) || end < tail {
		return q.ring[q.ringHead:end]
	}
	return nil
}

// issue gives the GPU t's next step, or reports that the queue is full.
func (q *queue) issue(t *task) bool {
	// Keeping little queued lets a cancel take effect soon.
	if q.issued-q.landed == maxSteps || q.landed != q.issued && q.load > 1.5 {
		return false
	}
	tune, seq, before := &t.link.tuning, q.issued+1, t.left
	blocks := max(tune.minBlocks, q.device.SMs/tune.share)
	first := t.rest[0].Len - t.skip
	var err error
	var listed int
	switch alone := len(t.rest) == 1; {
	case t.seamless && (first >= tune.bulk || alone && first > tune.inline):
		c := t.takeCopy(min(first, tune.step))
		err = q.device.Driver.Copy(q.stream, c, q.args.Flag, seq)
	case alone:
		whole, grain := t.takeCopy(min(first, tune.step)).Piece, grainFor(first, blocks, 1<<10)
		q.args.List, q.args.Whole, q.args.Grain = 0, whole, grain
		err = q.launch(int((whole.Len+grain-1)/grain), 32, blocks, seq)
	default:
		grain := grainFor(t.left, blocks, 4<<10)
		list := q.room(int(min(maxPieces, uint64(len(t.rest))+t.left/grain)))
		if list == nil {
			return false
		}
		listed = t.takeList(list, grain)
		q.args.List, q.args.Inward = uint64(uintptr(unsafe.Pointer(&list[0]))), !t.write
		err = q.launch(listed, teamFor(listed, before-t.left), blocks, seq)
	}
	if err != nil {
		t.err = xfer.Errorf(xfer.ErrFault, "%w", err)
		return true
	}
	load := float64(before-t.left) / float64(tune.step)
	q.steps[seq%maxSteps] = step{t, q.ringHead, load}
	q.issued, q.ringHead, q.load = seq, q.ringHead+listed, q.load+load
	t.running++
	return true
}

const warpsPerBlock = cuda.Threads / 32

// grainFor is the longest piece: from grain up to 32 KiB, but short enough that every warp gets some.
func grainFor(bytes uint64, blocks int, grain uint64) uint64 {
	for grain < 32<<10 && 2*grain*uint64(blocks*warpsPerBlock) <= bytes {
		grain *= 2
	}
	return grain
}

// teamFor gives short pieces fewer threads each, since a thread has 128 bytes in flight.
func teamFor(pieces int, bytes uint64) int {
	team := 32
	for team > 8 && bytes <= uint64(pieces*team*64) {
		team /= 2
	}
	return team
}

func (q *queue) launch(pieces, team, blocks int, seq uint32) error {
	q.args.Seq, q.args.Count, q.args.Team = seq, uint32(pieces), uint32(team)
	return q.device.Driver.Gather(q.stream, min(blocks, (pieces*team+cuda.Threads-1)/cuda.Threads), &q.args)
}
