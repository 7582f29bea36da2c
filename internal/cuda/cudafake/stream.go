package cudafake

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
)

// stream runs its work in order, on a goroutine that lives while there is some.
type stream struct {
	mu        sync.Mutex
	queue     []func() error
	busy      sync.WaitGroup
	capturing atomic.Bool
}

var errHandle = errors.New("CUDA_ERROR_INVALID_HANDLE (400)")

func (d *Driver) stream(s cuda.Stream) *stream {
	if s.IsDefault() {
		d.use(s.Device)
		return &d.defaultStreams[s.Device]
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.streams[s.Handle]
}

func (d *Driver) enqueue(handle cuda.Stream, work func() error) error {
	s := d.stream(handle)
	if s == nil {
		return errHandle
	}
	if err := d.Fault(); err != nil {
		return err
	} else if s.capturing.Load() {
		d.Kill(errors.New("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED (901)"))
		return d.Fault()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.queue = append(s.queue, work); len(s.queue) == 1 {
		s.busy.Go(func() { d.run(s) })
	}
	return nil
}

func (d *Driver) run(s *stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.queue) > 0 {
		work := s.queue[0]
		s.mu.Unlock()
		for d.Paused.Load() {
			time.Sleep(time.Millisecond)
		}
		if d.Fault() == nil {
			if err := work(); err != nil {
				d.Kill(err)
			}
		}
		s.mu.Lock()
		s.queue = s.queue[1:]
	}
}

func word(addr uint64) *atomic.Uint32 { return (*atomic.Uint32)(hostmem.Pointer(addr)) }

// NewStream implements cuda.Driver.
func (d *Driver) NewStream(dev int) (cuda.Stream, error) {
	d.use(dev)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastID++
	handle := uintptr(0x1000 + d.lastID)
	d.streams[handle] = new(stream)
	return cuda.Stream{Device: dev, Handle: handle}, nil
}

// DestroyStream implements cuda.Driver.
func (d *Driver) DestroyStream(s cuda.Stream) error {
	d.stream(s).busy.Wait()
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.streams, s.Handle)
	return d.Fault()
}

// StreamError implements cuda.Driver.
func (d *Driver) StreamError(cuda.Stream) error { return d.Fault() }

// Copy implements cuda.Driver.
func (d *Driver) Copy(s cuda.Stream, c cuda.Copy, flag uint64, seq uint32) error {
	if d.Copies.Add(1); c.Peer {
		d.PeerCopies.Add(1)
	}
	return d.enqueue(s, func() error {
		if c.Peer {
			src, _ := d.Allocation(c.Src)
			dst, _ := d.Allocation(c.Dst)
			if src.Device != c.SrcDevice || dst.Device != c.DstDevice || src.Type == cuda.Pinned || dst.Type == cuda.Pinned {
				return fmt.Errorf("cuMemcpyPeerAsync with the wrong contexts: %w", errInvalid)
			}
		}
		err := d.move(s.Device, c.Piece, true)
		if err == nil {
			word(flag).Store(seq)
		}
		return err
	})
}

// Gather implements cuda.Driver.
func (d *Driver) Gather(s cuda.Stream, blocks int, args *cuda.Args) error {
	if blocks < 1 || args.Team < 8 || args.Team > 32 {
		return errInvalid
	}
	d.Launches.Add(1)
	d.MostBlocks.Store(max(d.MostBlocks.Load(), int64(blocks)))
	a := *args
	return d.enqueue(s, func() error {
		for i := uint64(a.Count); i > 0; i-- { // backwards: nothing may rely on their order
			at := (i - 1) * a.Grain
			p := cuda.Piece{Src: a.Whole.Src + at, Dst: a.Whole.Dst + at, Len: min(a.Grain, a.Whole.Len-at)}
			if a.List != 0 {
				p = (*cuda.Entry)(hostmem.Pointer(a.List + (i-1)*uint64(unsafe.Sizeof(cuda.Entry{})))).Piece(a.Inward)
			}
			if err := d.move(s.Device, p, false); err != nil {
				return err
			}
		}
		word(a.Flag).Store(a.Seq)
		return nil
	})
}

// Record implements cuda.Driver.
func (d *Driver) Record(s cuda.Stream) (cuda.Event, error) {
	fired := new(atomic.Bool)
	if err := d.enqueue(s, func() error { fired.Store(true); return nil }); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastID++
	d.events[cuda.Event(d.lastID)] = fired
	return cuda.Event(d.lastID), nil
}

// Fired implements cuda.Driver.
func (d *Driver) Fired(e cuda.Event) (bool, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.events[e] == nil {
		return false, errHandle
	}
	return d.events[e].Load(), d.Fault()
}

// DestroyEvent implements cuda.Driver.
func (d *Driver) DestroyEvent(e cuda.Event) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.events, e)
	return nil
}

// Follow implements cuda.Driver.
func (d *Driver) Follow(s cuda.Stream, e cuda.Event) error {
	d.mu.RLock()
	fired := d.events[e]
	d.mu.RUnlock()
	if fired == nil {
		return errHandle
	}
	return d.Busy(s, fired.Load)
}

// Hold implements cuda.Driver. On a real GPU it would deadlock only some programs.
func (d *Driver) Hold(cuda.Stream, uint64, uint32) error {
	d.Kill(errors.New("a stream was held for work that CUDA has not been given"))
	return d.Fault()
}

// Busy stands for a long kernel of the application's, which runs until done reports true.
func (d *Driver) Busy(s cuda.Stream, done func() bool) error {
	return d.enqueue(s, func() error {
		for !done() && d.Fault() == nil {
			time.Sleep(100 * time.Microsecond)
		}
		return nil
	})
}

// Capture begins or ends the capture of a stream into a graph.
func (d *Driver) Capture(s cuda.Stream, on bool) { d.stream(s).capturing.Store(on) }

// CheckNotCapturing implements cuda.Driver.
func (d *Driver) CheckNotCapturing(handle cuda.Stream) error {
	if s := d.stream(handle); s == nil {
		return errHandle
	} else if s.capturing.Load() {
		return cuda.ErrCapturing
	}
	return nil
}
