package gpu

import (
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
)

// The driver refuses to register host memory twice, so all agents of a process
// share one table of what ferry has registered.
var pins struct {
	sync.Mutex
	table region.Table
	users map[*region.Region]int
}

// pin page-locks n bytes at addr, less what ferry or the application has locked
// already. It returns the ends of the separately locked parts that cover the range.
func pin(d cuda.Driver, dev int, addr, n uint64) (ends []uint64, release func(), err error) {
	pins.Lock()
	defer pins.Unlock()
	var held []*region.Region
	unpin := func() {
		for _, r := range held {
			if pins.users[r]--; pins.users[r] == 0 {
				delete(pins.users, r)
				pins.table.Remove(r)
				_ = d.HostUnregister(dev, r.Addr) // fails only if the context is dead
			}
		}
	}
	for at, end := addr, addr+n; at < end; ends = append(ends, at) {
		r := pins.table.Find(memreg.DRAM, 0, at)
		if r == nil {
			if a, err := d.Allocation(at); err == nil && a.Type == cuda.Pinned && a.Base+a.Size > at {
				at = a.Base + a.Size // the application's own
				continue
			}
			if r, err = pinGap(d, dev, memreg.Desc{Addr: at, Len: end - at}); err != nil {
				unpin()
				return nil, nil, err
			}
		}
		pins.users[r]++
		held, at = append(held, r), r.End()
	}
	return ends, func() {
		pins.Lock()
		defer pins.Unlock()
		unpin()
	}, nil
}

// pinGap registers want as far as the next range in the table.
func pinGap(d cuda.Driver, dev int, want memreg.Desc) (*region.Region, error) {
	for next := range pins.table.Overlapping(memreg.DRAM, want) {
		want.Len = next.Addr - want.Addr
		break
	}
	if err := d.HostRegister(dev, want.Addr, want.Len); err != nil {
		return nil, err
	}
	r := &region.Region{Region: backend.Region{Desc: want}}
	pins.table.Insert(r)
	if pins.users == nil {
		pins.users = map[*region.Region]int{}
	}
	return r, nil
}
