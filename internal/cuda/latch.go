package cuda

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/internal/hostmem"
)

const maxLatches = 16 << 10

// The words that held streams watch are never freed, and only count upwards: a
// stream may reach its wait long after the release, or after the agent has closed.
var latches struct {
	sync.Mutex
	free []uint64
	base uint64
}

// Latch stops s, without blocking the caller, until release is called.
func Latch(d Driver, s Stream) (release func(), err error) {
	latches.Lock()
	defer latches.Unlock()
	if latches.base == 0 {
		if latches.base, err = d.HostAlloc(s.Device, 4*maxLatches); err != nil {
			return nil, err
		}
		clear(hostmem.Bytes(latches.base, 4*maxLatches))
		for i := range uint64(maxLatches) {
			latches.free = append(latches.free, latches.base+4*i)
		}
	}
	if len(latches.free) == 0 {
		return nil, errors.New("too many streams are waiting for requests")
	}
	addr := latches.free[len(latches.free)-1]
	word := (*atomic.Uint32)(hostmem.Pointer(addr))
	if err := d.Hold(s, addr, word.Load()+1); err != nil {
		return nil, err
	}
	latches.free = latches.free[:len(latches.free)-1]
	return func() {
		word.Add(1)
		latches.Lock()
		defer latches.Unlock()
		latches.free = append(latches.free, addr)
	}, nil
}
