package nvlink

import (
	"errors"
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/wire"
)

// layout tells a peer in another process how to map a VRAM region. A handle
// opens at its allocation's base, so a view inside one is found by its offset.
type layout struct {
	Base uint64 `msgpack:"base"`
	// IDs tells the allocations from any that later take their address.
	IDs []uint64 `msgpack:"ids"`
	// PID is the owner's, as its own namespace numbers it.
	PID int `msgpack:"pid"`
	// Either an IPC handle, or the sizes of VMM chunks whose files are asked for next.
	Handle []byte   `msgpack:"handle"`
	Chunks []uint64 `msgpack:"chunks"`
}

// encodedLayout is kept because successive regions are often views of one allocation.
type encodedLayout struct {
	reach *gpu.Reach
	data  []byte
}

func (c *conn) export(r *backend.Region, part uint32) (backend.Grant, error) {
	device := c.host.GPUs.Opened(r.Device)
	reach, _ := device.Reach(r)
	span := reach.Span
	if c.peer.SameProcess {
		return backend.Grant{Direct: true}, nil
	}
	if part >= partFirstChunk && int(part-partFirstChunk) < len(span) {
		f, err := device.Driver.ExportChunk(r.Device, span[part-partFirstChunk].Base)
		if err != nil {
			err = fmt.Errorf("its VMM memory cannot be exported; create it with CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR (%w)", err)
		}
		return backend.Grant{File: f, Direct: true}, err
	}
	if last := c.exported.Load(); last != nil && last.reach == reach {
		return backend.Grant{Data: last.data, Direct: true}, nil
	}
	l := layout{Base: span[0].Base, PID: os.Getpid()}
	for _, a := range span {
		l.IDs = append(l.IDs, a.ID)
		switch {
		case a.Type == cuda.Chunk:
			l.Chunks = append(l.Chunks, a.Size)
		case a.Type == cuda.Private:
			return backend.Grant{}, errors.New("its memory is from cudaMallocAsync or cudaMallocManaged, which CUDA IPC cannot share")
		case len(span) > 1:
			return backend.Grant{}, errors.New("its region spans several cudaMalloc allocations; register them one by one")
		default:
			h, err := device.Driver.IpcExport(r.Device, a.Base)
			if err != nil {
				return backend.Grant{}, err
			}
			l.Handle = h[:]
		}
	}
	data := wire.Marshal(&l)
	c.exported.Store(&encodedLayout{reach, data})
	return backend.Grant{Data: data, Direct: true}, nil
}
