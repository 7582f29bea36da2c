package nvlink

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/topo"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// reach makes the peer's regions reachable from device, or records and returns why they are not.
func (c *conn) reach(ctx context.Context, device *gpu.Device, regions []*backend.Region) error {
	requests := make([]backend.GrantRequest, len(regions))
	for i, r := range regions {
		requests[i] = backend.GrantRequest{Region: r, Part: partLayout}
	}
	across := importer{conn: c, device: device}
	var refused error
	var failed error // for a reason that is not the region's own
	err := c.peer.Control.RequestGrants(ctx, requests, func(i int, g backend.Grant, err error) {
		r := regions[i]
		var reach *gpu.Reach
		var release func()
		switch {
		case failed != nil:
			return
		case err != nil:
		case r.Kind == memreg.DRAM:
			reach, release, err = c.reachHost(device, r, g)
		case c.peer.SameProcess:
			reach, err = reachInProcess(device, r)
		default:
			reach, release, err = across.reach(ctx, r, g)
		}
		if err == nil && r.Kind == memreg.VRAM {
			if err = c.prove(ctx, device, r); err != nil && release != nil {
				release()
			}
		}
		if interrupted := (*callError)(nil); errors.As(err, &interrupted) {
			failed = interrupted.error
			return
		}
		refused = cmp.Or(refused, device.SetReach(r, reach, release, err))
	})
	return cmp.Or(err, failed, refused)
}

// callError is a failure to talk to the peer, which says nothing about a region.
type callError struct{ error }

func (c *conn) reachHost(device *gpu.Device, r *backend.Region, g backend.Grant) (*gpu.Reach, func(), error) {
	if c.peer.SameProcess {
		return device.Pin(r.Desc, 0)
	}
	addr, unmap, err := share.Map(r, g)
	if err != nil {
		return nil, nil, err
	}
	reach, unpin, err := device.Pin(r.Desc, addr-r.Addr)
	if err != nil {
		unmap()
		return nil, nil, err
	}
	return reach, func() {
		unpin()
		unmap()
	}, nil
}

// between describes the way from device to another GPU, or itself. Ordinals
// differ between processes, so GPUs are compared by UUID.
func between(device *gpu.Device, uuid, how string) *gpu.Reach {
	if uuid == device.UUID {
		return &gpu.Reach{Link: gpu.SameGPU, Seamless: true, Detail: how + ", on one GPU"}
	}
	link := topo.Between(device.UUID, uuid)
	reach := &gpu.Reach{Link: gpu.PCIe, Seamless: true, Detail: how + ", over " + link.Via}
	if link.NVLink {
		reach.Link = gpu.NVLink
	}
	return reach
}

// explain adds what the topology knows to a failure to reach another GPU.
func explain(device *gpu.Device, uuid string, err error) error {
	if uuid != device.UUID {
		if link := topo.Between(device.UUID, uuid); link.NoPeerAccess != "" {
			return fmt.Errorf("no peer access between the GPUs (%s): %s: %w", link.Via, link.NoPeerAccess, err)
		}
	}
	return err
}

func reachInProcess(device *gpu.Device, r *backend.Region) (*gpu.Reach, error) {
	span, err := cuda.Span(device.Driver, r.Device, r.Addr, r.Len)
	if err != nil {
		return nil, err
	}
	reach := between(device, r.GPU, ", within the process")
	reach.Seamless = gpu.Seamless(span)
	if r.Device == device.Ordinal {
		return reach, nil
	}
	if err := device.Driver.EnablePeerAccess(device.Ordinal, r.Device); err != nil {
		return nil, explain(device, r.GPU, err)
	}
	for _, a := range span {
		switch a.Type {
		case cuda.Plain:
			reach.Peer, reach.Ordinal = true, r.Device
		case cuda.Chunk: // peer access does not cover VMM memory
			err = cmp.Or(err, device.Driver.GrantAccess(device.Ordinal, a.Base, a.Size))
		default:
			err = errors.New("peer access does not cover memory from cudaMallocAsync or cudaMallocManaged")
		}
	}
	return reach, err
}

// importer maps regions of another process. It reads a layout once for successive views of one allocation.
type importer struct {
	conn   *conn
	device *gpu.Device
	data   []byte
	layout layout
	key    mappingKey
}

func (im *importer) reach(ctx context.Context, r *backend.Region, g backend.Grant) (*gpu.Reach, func(), error) {
	c, device, l := im.conn, im.device, &im.layout
	if im.data == nil || !bytes.Equal(g.Data, im.data) {
		im.data, *l = nil, layout{}
		if err := wire.Unmarshal(g.Data, l); err != nil {
			return nil, nil, err
		}
		im.data, im.key = g.Data, mappingKey{c.peer.Process, device.Ordinal, fmt.Sprint(l.Base, l.IDs)}
	}
	how, open := ", CUDA IPC", func() (mapping, error) { return openHandle(device, l) }
	if len(l.Chunks) > 0 {
		how, open = ", CUDA VMM file descriptors", func() (mapping, error) { return c.openChunks(ctx, device, r, l) }
	}
	m, release, err := mappings.get(im.key, len(l.Chunks) == 0, open)
	if err != nil {
		return nil, nil, explain(device, r.GPU, err)
	}
	// A bad address in a kernel would kill our context, so the peer's word is not enough.
	if !(memreg.Desc{Addr: l.Base, Len: m.size}).Contains(r.Addr, r.Len) {
		release()
		return nil, nil, errors.New("the region is not inside the allocation that the peer exported")
	}
	reach := between(device, r.GPU, how)
	reach.Delta = m.base - l.Base
	return reach, release, nil
}

var errSamePID = errors.New("CUDA IPC fails between processes that have the same PID in different namespaces; " +
	"a shared PID namespace, or VMM memory such as PyTorch's expandable_segments, would save a copy")

func openHandle(device *gpu.Device, l *layout) (mapping, error) {
	if len(l.Handle) != len(cuda.IpcHandle{}) {
		return mapping{}, errors.New("a malformed IPC handle")
	}
	base, err := device.Driver.IpcOpen(device.Ordinal, cuda.IpcHandle(l.Handle))
	if err != nil && l.PID == os.Getpid() {
		return mapping{}, errSamePID
	} else if err != nil {
		return mapping{}, fmt.Errorf("%w; containers need a shared IPC namespace, and both GPUs visible", err)
	}
	m := mapping{base: base, close: func() { _ = device.Driver.IpcClose(device.Ordinal, base) }} // fails only if the context is dead
	if m.size, err = device.Driver.Extent(device.Ordinal, base); err != nil {
		m.close()
	}
	return m, err
}

func (c *conn) openChunks(ctx context.Context, device *gpu.Device, r *backend.Region, l *layout) (mapping, error) {
	var size uint64
	requests := make([]backend.GrantRequest, len(l.Chunks))
	for i, n := range l.Chunks {
		if n == 0 || n > 1<<42 {
			return mapping{}, errors.New("a malformed list of chunks")
		}
		requests[i], size = backend.GrantRequest{Region: r, Part: partFirstChunk + uint32(i)}, size+n
	}
	chunks, err := cuda.ReserveChunks(device.Driver, device.Ordinal, size)
	if err != nil {
		return mapping{}, err
	}
	if callErr := c.peer.Control.RequestGrants(ctx, requests, func(i int, g backend.Grant, refusal error) {
		if err = cmp.Or(err, refusal); err == nil {
			err = appendImported(device, chunks, l.Chunks[i], g.File)
		}
	}); callErr != nil {
		err = &callError{callErr}
	}
	if err != nil {
		chunks.Free()
		return mapping{}, err
	}
	return mapping{base: chunks.Addr, size: size, close: chunks.Free}, nil
}

func appendImported(device *gpu.Device, chunks *cuda.Chunks, n uint64, f *os.File) error {
	if f == nil {
		return errors.New("the peer sent no file")
	}
	return chunks.Append(n, func(addr uint64) error { return device.Driver.ImportChunk(device.Ordinal, addr, n, f) })
}
