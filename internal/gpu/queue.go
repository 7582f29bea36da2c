package gpu

import (
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/sched"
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

	// The queue's lock guards the rest.
	sched.Queue[task]
	issued, landed uint32 // step numbers
	steps          [maxSteps]step
	ringHead       int
	load           float64 // the steps in flight, as fractions of the largest step
	args           cuda.Args

	// Only the engine's poller uses these.
	stuckAt    uint64
	stuckSince time.Duration
}

type step struct {
	task      *sched.Task[task]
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
	// Zero the counter, and launch once: the first launch is slow, and may wait for the whole device.
	clear(hostmem.Bytes(pinned, flagBytes))
	if err := d.Driver.Copy(q.stream, cuda.Copy{Piece: cuda.Piece{Src: pinned, Dst: arrived, Len: 4}}, pinned, 0); err != nil {
		return err
	}
	q.args = cuda.Args{Arrived: arrived, Flag: pinned, Team: 32}
	return d.Driver.Gather(q.stream, 1, &q.args)
}

// submit queues a job, and issues one step.
func (q *queue) submit(job *backend.Job) {
	q.Lock()
	t := q.Add(job)
	t.State.reset(q.device, job.Plan, &t.Cursor)
	q.advance(1)
}

func (q *queue) cancel(job *backend.Job) {
	q.Lock()
	defer q.Unlock()
	q.Cancel(job)
}

func (q *queue) poll() {
	if due := q.due.Load(); due != 0 && int32(q.flag.Load()-uint32(due)) >= 0 && q.TryLock() {
		q.advance(maxSteps)
	}
}

// advance retires steps and issues up to budget new ones. It releases the lock.
func (q *queue) advance(budget int) {
	defer q.Unlock()
	if q.landed != q.issued {
		q.retire(q.flag.Load(), nil)
	}
	for t := q.Next(); budget > 0 && t != nil && q.issue(t); t = q.Next() {
		budget--
	}
	var due uint64
	if budget == 0 && q.Waiting() > 0 {
		due = 1<<32 | uint64(q.landed)
	} else if q.landed != q.issued {
		due = 1<<32 | uint64(q.landed+1)
	}
	if was := q.due.Swap(due); was == 0 && due != 0 {
		q.device.busy.Add(1)
	} else if was != 0 && due == 0 {
		q.device.busy.Add(-1)
	}
}

func (q *queue) retire(upTo uint32, fault error) {
	for int32(upTo-q.landed) > 0 {
		q.landed++
		s := &q.steps[q.landed%maxSteps]
		q.Settle(s.task, fault)
		q.load, s.task = q.load-s.load, nil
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
		q.Lock()
		q.retire(q.issued, xfer.Errorf(xfer.ErrFault, "%w", err))
		q.flag.Store(q.issued)
		q.advance(maxSteps)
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

// issue gives the GPU a task's next step, or reports that the queue is full.
func (q *queue) issue(queued *sched.Task[task]) bool {
	t := &queued.State
	// Keeping little queued lets a cancel take effect soon.
	if q.issued-q.landed == maxSteps || q.landed != q.issued && q.load > 1.5 {
		return false
	}
	tune, seq, before := &t.link.tuning, q.issued+1, t.Left
	blocks := max(tune.minBlocks, q.device.SMs/tune.share)
	first := t.Rest[0].Len - t.Skip
	var err error
	var listed int
	switch alone := len(t.Rest) == 1; {
	case t.seamless && (first >= tune.bulk || alone && first > tune.inline):
		c := t.takeCopy(t.extent(min(first, tune.step)))
		err = q.device.Driver.Copy(q.stream, c, q.args.Flag, seq)
	case alone:
		whole, grain := t.takeCopy(min(first, tune.step)).Piece, grainFor(first, blocks, 1<<10)
		q.args.List, q.args.Whole, q.args.Grain = 0, whole, grain
		err = q.launch(int((whole.Len+grain-1)/grain), 32, blocks, seq)
	default:
		grain := grainFor(t.Left, blocks, 4<<10)
		list := q.room(int(min(maxPieces, uint64(len(t.Rest))+t.Left/grain)))
		if list == nil {
			return false
		}
		listed = t.takeList(list, grain)
		q.args.List, q.args.Inward = uint64(uintptr(unsafe.Pointer(&list[0]))), !t.write
		err = q.launch(listed, teamFor(listed, before-t.Left), blocks, seq)
	}
	if err != nil {
		q.Stop(queued, xfer.Errorf(xfer.ErrFault, "%w", err))
		return true
	}
	load := float64(before-t.Left) / float64(tune.step)
	q.steps[seq%maxSteps] = step{queued, q.ringHead, load}
	q.issued, q.ringHead, q.load = seq, q.ringHead+listed, q.load+load
	q.Issue(queued)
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
