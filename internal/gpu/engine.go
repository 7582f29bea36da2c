// Package gpu runs copies that involve device memory, for every backend: the
// gather kernel for lists, and the copy engines for large pieces.
package gpu

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/spin"
)

// Engine is one agent's streams on the GPUs that it uses. Its zero value is
// ready, and does not load CUDA until a device is asked for.
//
// The GPU reports progress by writing to pinned memory. Waiters poll that, and
// so does a goroutine of the engine's while work is in flight.
type Engine struct {
	mu      sync.Mutex
	devices atomic.Pointer[[]*Device] // by ordinal; nil until opened
	busy    atomic.Int32              // queues with work
	starts  atomic.Uint64
	polling atomic.Bool
	wake    chan bool // false stops the poller
	polls   gate.Gate // keeps the flags mapped under a late Poll
	poller  sync.WaitGroup

	executors backend.Cache[int] // for remote VRAM

	splitsMu sync.Mutex
	splits   map[*backend.Job]*split
}

// Device is one GPU of an Engine.
type Device struct {
	cuda.Device
	Ordinal int
	Driver  cuda.Driver

	busy        *atomic.Int32 // the engine's
	reaches     backend.Cache[*Reach]
	pagesOfFunc func(*backend.Region) *Pages // pagesOf, bound once
	// Small copies do not wait behind large ones, nor reads behind writes.
	queues  [3]queue
	pinned  uint64 // the queues' flags and lists
	counter uint64 // device memory for the kernel's arrival counts
}

// Opened returns a device that Device has opened, or nil.
func (e *Engine) Opened(ordinal int) *Device {
	if devices := e.devices.Load(); devices != nil && uint(ordinal) < uint(len(*devices)) {
		return (*devices)[ordinal]
	}
	return nil
}

// Device opens a GPU by its ordinal in this process.
func (e *Engine) Device(ordinal int) (*Device, error) {
	if d := e.Opened(ordinal); d != nil {
		return d, nil
	}
	driver, err := cuda.Open()
	if err != nil {
		return nil, err
	}
	all := driver.Devices()
	if uint(ordinal) >= uint(len(all)) {
		return nil, fmt.Errorf("there is no CUDA device %d; this process sees %d", ordinal, len(all))
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if d := e.Opened(ordinal); d != nil {
		return d, nil
	}
	d := &Device{Device: all[ordinal], Ordinal: ordinal, Driver: driver, busy: &e.busy}
	d.pagesOfFunc = d.pagesOf
	if err := d.open(); err != nil {
		d.close()
		return nil, err
	}
	devices := make([]*Device, len(all))
	if old := e.devices.Load(); old != nil {
		copy(devices, *old)
	} else {
		e.wake = make(chan bool, 1)
		e.poller.Go(e.poll)
	}
	devices[ordinal] = d
	e.devices.Store(&devices)
	return d, nil
}

// PCIAddresses lists the GPUs that have been opened.
func (e *Engine) PCIAddresses() (addresses []string) {
	if devices := e.devices.Load(); devices != nil {
		for _, d := range *devices {
			if d != nil {
				addresses = append(addresses, d.PCI)
			}
		}
	}
	return addresses
}

func (d *Device) open() (err error) {
	if d.pinned, err = d.Driver.HostAlloc(d.Ordinal, uint64(len(d.queues))*queueBytes); err != nil {
		return err
	}
	const spacing = 128
	if d.counter, err = d.Driver.Alloc(d.Ordinal, uint64(len(d.queues))*spacing); err != nil {
		return err
	}
	for i := range uint64(len(d.queues)) {
		if err := d.queues[i].open(d, d.pinned+i*queueBytes, d.counter+i*spacing); err != nil {
			return err
		}
	}
	return nil
}

// close ignores errors: they mean that the context is already dead.
func (d *Device) close() {
	for i := range d.queues {
		if s := d.queues[i].stream; s.Handle != 0 {
			_ = d.Driver.DestroyStream(s)
		}
	}
	if d.counter != 0 {
		_ = d.Driver.Free(d.Ordinal, d.counter)
	}
	if d.pinned != 0 {
		_ = d.Driver.HostFree(d.Ordinal, d.pinned)
	}
}

// Close frees everything. No work may be in flight.
func (e *Engine) Close() {
	devices := e.devices.Load()
	if devices == nil {
		return
	}
	e.wake <- false
	e.poller.Wait()
	e.polls.Shut()
	for _, d := range *devices {
		if d != nil {
			d.close()
		}
	}
}

// Poll ends the copies that have landed and starts those that were waiting.
// It costs a nanosecond when there are none.
func (e *Engine) Poll() {
	if e.busy.Load() > 0 && e.polls.Enter() {
		e.each((*queue).poll)
		e.polls.Leave()
	}
}

func (e *Engine) each(f func(*queue)) {
	devices := e.devices.Load()
	if devices == nil {
		return
	}
	for _, d := range *devices {
		for i := 0; d != nil && i < len(d.queues); i++ {
			f(&d.queues[i])
		}
	}
}

func (e *Engine) rouse() {
	e.starts.Add(1)
	if !e.polling.Load() {
		select {
		case e.wake <- true:
		default:
		}
	}
}

// linger is how long the poller stays up without work, which spares a run of
// posts the system call that wakes it.
const linger = 2 * time.Millisecond

func (e *Engine) poll() {
	for <-e.wake {
		e.polling.Store(true)
		seen, since := e.starts.Load(), spin.Now()
		for e.busy.Load() > 0 || spin.Now()-since < linger {
			if starts := e.starts.Load(); starts != seen {
				seen, since = starts, spin.Now()
			}
			spin.Nap(min(spin.Now()-since, 16*time.Millisecond))
			e.Poll()
			e.each((*queue).checkFault)
		}
		e.polling.Store(false)
		if e.busy.Load() > 0 { // started while polling was still set
			e.rouse()
		}
	}
}
