package mail

import (
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/ferryxfer/ferry/internal/hostmem"
)

const (
	ringCells = 127
	cellData  = 256 - 12
)

// ring carries short notifications one way through shared memory. Notification
// n goes in cell n%ringCells, stamped with n, so that a short one reaches the
// reader in a single cache line. Whatever does not fit goes over the socket,
// and the numbers keep the two in order.
type ring struct {
	next  atomic.Uint64 // the number that the reader wants; all earlier ones have arrived
	_     [120]byte
	armed atomic.Bool // the reader is parked: whoever clears this must wake it
	_     [124]byte
	cells [ringCells]cell
}

type cell struct {
	stamp atomic.Uint64
	len   uint32
	data  [cellData]byte
}

const ringSize = uint64(unsafe.Sizeof(ring{}))

func newRing() (*ring, *os.File, error) {
	b, f, err := hostmem.NewShared(ringSize)
	return asRing(b), f, err
}

func mapRing(f *os.File) (*ring, error) {
	b, err := hostmem.MapShared(f, ringSize)
	return asRing(b), err
}

func asRing(b []byte) *ring { return (*ring)(unsafe.Pointer(unsafe.SliceData(b))) }

func (r *ring) unmap() {
	if r != nil {
		hostmem.Unmap(unsafe.Slice((*byte)(unsafe.Pointer(r)), ringSize))
	}
}

func (r *ring) put(n uint64, msg []byte) {
	c := &r.cells[n%ringCells]
	c.len = uint32(copy(c.data[:], msg))
	c.stamp.Store(n)
}

// get returns notification n if it is there. The bytes are the cell's own.
func (r *ring) get(n uint64) ([]byte, bool) {
	c := &r.cells[n%ringCells]
	if c.stamp.Load() != n {
		return nil, false
	}
	return c.data[:min(c.len, cellData)], true
}
