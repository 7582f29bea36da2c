// Package staging bounds the memory through which an agent relays transfers.
package staging

import (
	"context"
	"fmt"
	"sync"

	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
)

// BufferSize is small enough to stay in a core's cache between two copies.
const BufferSize = 512 << 10

// Direction says what a buffer is for.
type Direction int

// Each direction has its own buffers. A sender may hold one until the receiver
// reads, so senders that took them all would deadlock with each other's receivers.
const (
	Sending Direction = iota
	Receiving
)

// Pool lends buffers to socket lanes, a chunk at a time, and keeps the account
// of the windows that other lanes own. Each use has a share of the limit.
type Pool struct {
	loans [2]chan struct{} // one token for each buffer in use

	mu      sync.Mutex
	free    []*memreg.Region // newest last: it is the likeliest to be in cache
	windows [2]uint64        // bytes that are left for windows, by kind
	limit   uint64
}

// NewPool makes a pool of at most limit bytes of each kind, which it maps as they are needed.
func NewPool(limit uint64) *Pool {
	p := &Pool{limit: limit, windows: [2]uint64{memreg.DRAM: limit / 2, memreg.VRAM: limit}}
	for i := range p.loans {
		p.loans[i] = make(chan struct{}, limit/4/BufferSize)
	}
	return p
}

// Get waits for a buffer.
func (p *Pool) Get(ctx context.Context, dir Direction) (*memreg.Region, error) {
	select {
	case p.loans[dir] <- struct{}{}:
	default:
		select {
		case p.loans[dir] <- struct{}{}:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if n := len(p.free); n > 0 {
		r := p.free[n-1]
		p.free = p.free[:n-1]
		return r, nil
	}
	r, err := NewBuffer(BufferSize)
	if err != nil {
		<-p.loans[dir]
	}
	return r, err
}

// Put returns a buffer.
func (p *Pool) Put(dir Direction, r *memreg.Region) {
	p.mu.Lock()
	p.free = append(p.free, r)
	p.mu.Unlock()
	<-p.loans[dir]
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

// NewWindow is NewBuffer, on the account of the windows until it is forgotten.
func (p *Pool) NewWindow(n uint64) (*memreg.Region, error) {
	release, err := p.Reserve(memreg.DRAM, n)
	if err != nil {
		return nil, err
	}
	r, err := NewBuffer(n)
	if err != nil {
		release()
		return nil, err
	}
	r.Keep(p, true, release)
	return r, nil
}

// Close frees the buffers, all of which must have been returned.
func (p *Pool) Close() {
	for _, r := range p.free {
		r.Forget()
	}
	p.free = nil
}

// NewBuffer maps n private bytes. Its Forget unmaps them.
func NewBuffer(n uint64) (*memreg.Region, error) {
	b, err := hostmem.Map(n)
	if err != nil {
		return nil, err
	}
	return Own(b), nil
}

// Own describes a mapping from package hostmem as a region whose Forget unmaps it.
func Own(b []byte) *memreg.Region {
	r := &memreg.Region{Desc: memreg.DescOf(b)}
	r.Keep(r, true, func() { hostmem.Unmap(b) })
	return r
}
