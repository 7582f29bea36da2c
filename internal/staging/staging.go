// Package staging bounds the memory through which an agent relays transfers.
package staging

import (
	"fmt"
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
)

// BufferSize is small enough to stay in a core's cache between two copies.
const BufferSize = 512 << 10

// MinLimit is the least memory that a Pool works with.
const MinLimit = 4 * BufferSize

// Pool lends buffers to socket lanes, a chunk at a time, and keeps the account
// of the windows that other lanes own. Each use has a share of the limit.
type Pool struct {
	limit    uint64
	capacity int // buffers for each direction

	mu      sync.Mutex
	ledgers [2]ledger
	free    []*Loan   // newest last: it is the likeliest to be in cache
	windows [2]uint64 // bytes that are left for windows, by kind
}

// NewPool makes a pool of at most limit bytes of each kind, which it maps as they are needed.
func NewPool(limit uint64) *Pool {
	return &Pool{limit: limit, capacity: int(limit / 4 / BufferSize), windows: [2]uint64{memreg.DRAM: limit / 2, memreg.VRAM: limit}}
}

// Reserve accounts for a window of n bytes until release is called.
func (p *Pool) Reserve(kind memreg.Kind, n uint64) (release func(), err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n > p.windows[kind] {
		return nil, fmt.Errorf("this agent's %d MiB of staging memory is in use; Config.StagingBytes raises it", p.limit>>20)
	}
	p.windows[kind] -= n
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.windows[kind] += n
	}, nil
}

// NewWindow is NewBuffer, on the account of the windows until it is released.
func (p *Pool) NewWindow(n uint64) (*backend.Region, error) {
	release, err := p.Reserve(memreg.DRAM, n)
	if err != nil {
		return nil, err
	}
	r, err := NewBuffer(n)
	if err != nil {
		release()
		return nil, err
	}
	r.OnRelease(release)
	return r, nil
}

// Close frees the buffers, all of which must have been returned.
func (p *Pool) Close() {
	for _, loan := range p.free {
		loan.Region.Release()
	}
	p.free = nil
}

// NewBuffer maps n private bytes. Its Release unmaps them.
func NewBuffer(n uint64) (*backend.Region, error) {
	b, err := hostmem.Map(n)
	if err != nil {
		return nil, err
	}
	return Own(b), nil
}

// Own describes a mapping from package hostmem as a region whose Release unmaps it.
func Own(b []byte) *backend.Region {
	r := &backend.Region{Desc: memreg.DescOf(b)}
	r.OnRelease(func() { hostmem.Unmap(b) })
	return r
}
