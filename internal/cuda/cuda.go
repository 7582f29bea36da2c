// Package cuda is ferry's binding to the CUDA driver, which it loads at run time.
//
// Calls name their device by ordinal and run in its primary context, which is
// retained on first use for the life of the process. They leave the calling
// thread's current context as it was, and disturb no graph capture.
package cuda

import (
	"errors"
	"os"
	"sync"
)

// Driver is what ferry needs of CUDA. It is an interface so that tests can
// stand in a machine with several GPUs.
type Driver interface {
	Devices
	Memory
	HostMemory
	IPC
	VMM
	Streams
	Ordering
	Symmetric
}

// Devices lists the GPUs and connects them.
type Devices interface {
	// Devices is indexed by ordinal.
	Devices() []Device
	// Active reports whether this process has a context on dev. It makes none.
	Active(dev int) bool
	// EnablePeerAccess lets dev reach peer's plain allocations. It may be repeated.
	EnablePeerAccess(dev, peer int) error
	// Within runs f with dev's context current, for libraries that expect that.
	Within(dev int, f func()) error
}

// InUse lists the GPUs on which this process has a context.
func InUse(d Devices) (ordinals []int) {
	for dev := range d.Devices() {
		if d.Active(dev) {
			ordinals = append(ordinals, dev)
		}
	}
	return ordinals
}

// Device describes one GPU.
type Device struct {
	UUID string // as nvidia-smi prints it
	Name string
	PCI  string // its address, as in 0000:3B:00.0
	SMs  int
	// Multicast means that it can join a multicast object, through an NVSwitch.
	Multicast bool
}

// Memory allocates and inspects device memory.
type Memory interface {
	Alloc(dev int, n uint64) (uint64, error)
	Free(dev int, addr uint64) error
	// Available is the device's free memory.
	Available(dev int) (uint64, error)
	// Allocation describes the allocation, VMM chunk or pinned host range around
	// addr. For any other address its Type is Unknown.
	Allocation(addr uint64) (Allocation, error)
	// Identity is the ID alone, at a fraction of the cost, or 0 if nothing is mapped at addr.
	Identity(addr uint64) uint64
	// Memcpy copies between any two addresses and waits for the result.
	Memcpy(dev int, dst, src, n uint64) error
}

// Allocation is one unit of memory as the driver sees it.
type Allocation struct {
	Type       Type
	Base, Size uint64
	Device     int
	ID         uint64 // never reused within the process
}

// Type says how an Allocation was made, which decides how it can be shared.
type Type uint8

// The types of allocation.
const (
	Unknown Type = iota
	Pinned       // page-locked host memory
	Plain        // cuMemAlloc: it has an IPC handle
	Chunk        // cuMemMap: it may export a file descriptor
	Private      // a memory pool or managed memory: it cannot be shared
)

// HostMemory makes host memory reachable by every GPU, at its host address.
type HostMemory interface {
	HostAlloc(dev int, n uint64) (uint64, error)
	HostFree(dev int, addr uint64) error
	HostRegister(dev int, addr, n uint64) error
	HostUnregister(dev int, addr uint64) error
}

// IPC shares Plain allocations between processes.
type IPC interface {
	IpcExport(dev int, base uint64) (IpcHandle, error)
	// IpcOpen returns the base of the allocation, mapped for dev.
	IpcOpen(dev int, h IpcHandle) (uint64, error)
	IpcClose(dev int, base uint64) error
	// Extent is the size of what IpcOpen mapped.
	Extent(dev int, base uint64) (uint64, error)
}

// IpcHandle is a CUipcMemHandle.
type IpcHandle [64]byte

// VMM is the virtual memory API, in units of chunks.
type VMM interface {
	Reserve(dev int, n uint64) (uint64, error)
	Unreserve(dev int, addr, n uint64) error
	// Unmap unmaps the chunks that start at addr, given their sizes.
	Unmap(dev int, addr uint64, chunks []uint64) error
	// CreateChunk and ImportChunk map a chunk at a reserved address.
	CreateChunk(dev int, addr, n uint64, exportable bool) error
	ImportChunk(dev int, addr, n uint64, f *os.File) error
	ExportChunk(dev int, addr uint64) (*os.File, error)
	// GrantAccess lets dev read and write whole mapped chunks.
	GrantAccess(dev int, addr, n uint64) error
}

// Stream is a CUstream, with the device whose default stream the handles 0 to 2 mean.
type Stream struct {
	Device int
	Handle uintptr
}

// IsDefault reports whether the handle means a different stream on each device.
func (s Stream) IsDefault() bool { return s.Handle <= 2 }

// Streams moves bytes asynchronously.
type Streams interface {
	// NewStream makes a non-blocking stream of the highest priority, with the kernel loaded.
	NewStream(dev int) (Stream, error)
	// DestroyStream waits for the stream's work first.
	DestroyStream(s Stream) error
	// StreamError is the fault, if any, that has stopped the stream's work.
	StreamError(s Stream) error
	// Copy queues one copy, then sets the pinned word at flag to seq.
	Copy(s Stream, c Copy, flag uint64, seq uint32) error
	// Gather launches the kernel.
	Gather(s Stream, blocks int, args *Args) error
}

// Copy is a copy-engine transfer.
type Copy struct {
	Piece
	// Peer selects cuMemcpyPeerAsync, for two GPUs of this process.
	Peer                 bool
	SrcDevice, DstDevice int
}

// Piece is one contiguous copy.
type Piece struct{ Src, Dst, Len uint64 }

// Entry is a Piece of under 64 KiB in the kernel's list. User addresses have 56
// bits at most, so it fits one 16-byte read over PCIe.
type Entry struct{ x, y uint64 }

// Set packs a piece, in few instructions. N's low byte tops x. All of n is added
// into y, where that byte can be taken out again.
func (e *Entry) Set(local, remote, n uint64) { e.x, e.y = local+n<<56, remote+n<<48 }

// Piece unpacks the entry, as the kernel does.
func (e *Entry) Piece(inward bool) Piece {
	low := e.x >> 56
	y := e.y - low<<48
	local, remote, n := e.x<<8>>8, y<<8>>8, y>>56<<8|low
	if inward {
		return Piece{remote, local, n}
	}
	return Piece{local, remote, n}
}

// Args is the kernel's argument; kernel/gather.cu explains the fields.
type Args struct {
	List          uint64
	Whole         Piece
	Grain         uint64
	Arrived, Flag uint64
	Seq           uint32
	Count, Team   uint32
	Inward        bool
}

// Threads is the size of the kernel's thread blocks.
const Threads = 512

// Event is a CUevent.
type Event uintptr

// Ordering ties transfers to the application's own streams.
type Ordering interface {
	// CheckNotCapturing fails for a stream that is being captured into a graph. Record or Follow would break the capture.
	CheckNotCapturing(s Stream) error
	// Record returns a new event that fires after the work now in s.
	Record(s Stream) (Event, error)
	Fired(e Event) (bool, error)
	DestroyEvent(e Event) error
	// Follow makes the work that s is given from now on wait for e.
	Follow(s Stream, e Event) error
	// Hold stops s until the pinned word at flag reaches seq. It is for tests, to stand
	// for a long kernel. CUDA does not know what a held stream waits for, so a kernel's
	// first use, a copy to pageable memory or cuMemFree can then deadlock the process.
	Hold(s Stream, flag uint64, seq uint32) error
}

// ErrCapturing means that a stream is being captured into a graph.
var ErrCapturing = errors.New("it is being captured into a CUDA graph")

// ErrNoPeerAccess means that one GPU cannot address another's memory.
var ErrNoPeerAccess = errors.New("no peer access")

var current = sync.OnceValues(load)

// Open returns the process's driver. The first call initializes CUDA.
func Open() (Driver, error) { return current() }

// Use makes Open return its arguments. Tests call it before anything else uses the package.
func Use(d Driver, err error) { current = func() (Driver, error) { return d, err } }
