// Package share holds what the backends for one host have in common: mapping a
// peer's Alloc memory, and copying within this address space or into the peer's.
package share

import (
	"errors"
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/link"
)

// Grant hands a peer the file behind Alloc memory.
func Grant(r *backend.Region) (backend.Grant, error) {
	if !r.Shared {
		return backend.Grant{}, errors.New("the region did not come from Alloc")
	}
	f, err := link.Dup(r.File)
	return backend.Grant{File: f, Direct: true}, err
}

// Map maps what Grant gave for the peer's region r. A goroutine faults the
// pages in, so a first small transfer does not wait for all of them.
func Map(r *backend.Region, g backend.Grant) (addr uint64, unmap func(), err error) {
	if g.File == nil {
		return 0, nil, errors.New("the peer sent no file")
	}
	mem, err := hostmem.MapShared(g.File, r.Len)
	if err != nil {
		return 0, nil, err
	}
	var mapped gate.Gate
	go func() {
		for part := range slices.Chunk(mem, 8<<20) {
			if !mapped.Enter() {
				return
			}
			hostmem.Populate(part)
			mapped.Leave()
		}
	}()
	return hostmem.Addr(mem), func() {
		mapped.Shut()
		hostmem.Unmap(mem)
	}, nil
}
