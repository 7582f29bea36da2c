// Package cudafake is a CUDA driver for tests: several GPUs, made of host
// memory, whose pointers the host cannot read.
//
// It is as strict as the real one where ferry could go wrong. A kernel that
// touches memory out of its GPU's reach kills the context, an IPC handle opens
// only in a process with another PID, and a copy engine cannot cross allocations.
// A stream that is held for something that CUDA does not know of, or an event on a
// stream that is being captured, kills the context too. Each GPU has a default
// stream of its own, and has a context from the first call that names it.
package cudafake

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/internal/topo"
)

// The machine's eight GPUs, by their fixed numbers. All are joined by NVLink but these two.
const (
	PCIeGPU     = 2 // it has peer access, over PCIe
	IsolatedGPU = 3 // it has no peer access
)

// Driver implements cuda.Driver and topo.Source.
type Driver struct {
	// Counts of the work that streams have been given.
	Launches, Copies, PeerCopies, Multicasts atomic.Int64
	// BreakMulticast makes stores through a multicast pointer miss one GPU.
	BreakMulticast atomic.Bool
	// BreakPeerAccess makes one GPU's copies to and from another do nothing, without an error.
	BreakPeerAccess atomic.Bool
	// PinnedBytes is how much of the application's memory has been page-locked so far.
	PinnedBytes atomic.Uint64
	// These are how many of the next calls fail: to page-lock the application's
	// memory, to export GPU memory, and to map that of another process.
	FailPins, FailExports, FailImports atomic.Int64
	// Paused keeps every stream from starting its next piece of work.
	Paused atomic.Bool
	// Starting keeps a call from making a context.
	Starting atomic.Bool
	// MostBlocks is the largest grid so far.
	MostBlocks atomic.Int64

	visible []int // GPU numbers, by ordinal
	devices []cuda.Device

	mu             sync.RWMutex
	table          region.Table // device memory as VRAM and pinned host memory as DRAM, both on device 0
	memory         map[*region.Region]*memory
	reserved       map[uint64][]byte
	peers          map[[2]int]bool
	lastID         uint64
	streams        map[uintptr]*stream
	events         map[cuda.Event]*atomic.Bool
	defaultStreams []stream
	contexts       atomic.Uint64 // a bit for each ordinal
	fault          atomic.Pointer[error]
}

// memory is an allocation, a chunk, an IPC mapping or a pinned range.
type memory struct {
	cuda.Allocation
	data       []byte
	file       *os.File
	gpu        int   // the number of the GPU that holds it
	access     []int // ordinals that may touch it
	exportable bool
	imported   bool
	multicast  *multicast
}

// New makes a driver that sees the given GPUs in that order, as
// CUDA_VISIBLE_DEVICES does.
func New(visible ...int) *Driver {
	var devices []cuda.Device
	for _, gpu := range visible {
		devices = append(devices, cuda.Device{UUID: UUID(gpu), Name: "Fake GPU", SMs: 132, Multicast: gpu != PCIeGPU && gpu != IsolatedGPU})
	}
	return &Driver{
		visible: visible, devices: devices, defaultStreams: make([]stream, len(visible)),
		memory: map[*region.Region]*memory{}, reserved: map[uint64][]byte{}, peers: map[[2]int]bool{},
		streams: map[uintptr]*stream{}, events: map[cuda.Event]*atomic.Bool{},
	}
}

// UUID is that of the GPU with a fixed number.
func UUID(gpu int) string { return fmt.Sprintf("GPU-fake-%d", gpu) }

// Devices implements cuda.Driver.
func (d *Driver) Devices() []cuda.Device { return d.devices }

// Active implements cuda.Driver.
func (d *Driver) Active(dev int) bool { return d.contexts.Load()>>dev&1 != 0 }

func (d *Driver) use(dev int) {
	for d.Starting.Load() && !d.Active(dev) {
		time.Sleep(time.Millisecond)
	}
	d.contexts.Or(1 << dev)
}

func canAccess(a, b int) bool { return a == b || a != IsolatedGPU && b != IsolatedGPU }

// Between implements topo.Source.
func (*Driver) Between(a, b string) (topo.Link, error) {
	switch pair := []string{a, b}; {
	case slices.Contains(pair, UUID(IsolatedGPU)):
		return topo.Link{Via: "PCIe, across CPU sockets", NoPeerAccess: "the chipset does not support it"}, nil
	case slices.Contains(pair, UUID(PCIeGPU)):
		return topo.Link{Via: "PCIe, through one switch"}, nil
	}
	return topo.Link{NVLink: true, Via: "NVLink"}, nil
}

// Rates implements topo.Source.
func (*Driver) Rates(string) topo.Rates { return topo.Rates{Copy: 2400, NVLink: 450, PCIe: 63} }

// EnablePeerAccess implements cuda.Driver.
func (d *Driver) EnablePeerAccess(dev, peer int) error {
	if !canAccess(d.visible[dev], d.visible[peer]) {
		return fmt.Errorf("GPU %d has %w to GPU %d", dev, cuda.ErrNoPeerAccess, peer)
	}
	d.use(dev)
	d.use(peer)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.peers[[2]int{dev, peer}] = true
	return nil
}

// Within implements cuda.Driver.
func (d *Driver) Within(dev int, f func()) error {
	d.use(dev)
	f()
	return nil
}

// Fault is what killed the context, or nil.
func (d *Driver) Fault() error {
	if fault := d.fault.Load(); fault != nil {
		return *fault
	}
	return nil
}

// Kill makes the context fail, as after a bad address in any of the application's kernels.
func (d *Driver) Kill(fault error) { d.fault.CompareAndSwap(nil, &fault) }

// injected uses up one of the failures that are left, if there is any.
func injected(left *atomic.Int64) error {
	for n := left.Load(); n > 0; n = left.Load() {
		if left.CompareAndSwap(n, n-1) {
			return errors.New("CUDA_ERROR_OUT_OF_MEMORY (2)")
		}
	}
	return nil
}

// Held counts what is allocated, mapped, pinned or open, to find leaks.
type Held struct{ Allocations, Imports, Pins, Streams, Events int }

// Held returns the current counts.
func (d *Driver) Held() Held {
	d.mu.RLock()
	defer d.mu.RUnlock()
	held := Held{Streams: len(d.streams), Events: len(d.events)}
	for _, m := range d.memory {
		switch {
		case m.imported:
			held.Imports++
		case m.Type == cuda.Pinned:
			held.Pins++
		default:
			held.Allocations++
		}
	}
	return held
}
