package nvlink

import (
	"bytes"
	"context"
	"errors"
	"os"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/sched"
	"github.com/ferryxfer/ferry/internal/staging"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// A driver can claim peer access that silently moves nothing, as under an IOMMU or
// with PCIe ACS on. So before one GPU first uses another's memory, the GPU that
// holds some writes a known answer there, and the other has to read and replace it.

const answerSize = 4096

var errFalseAccess = errors.New("the driver claims peer access between the GPUs, but a test copy gave the wrong bytes; " +
	"check the IOMMU and PCIe ACS settings")

func answer(seed byte) []byte {
	b := make([]byte, answerSize)
	for i := range b {
		b[i] = seed + byte(i*7+i>>8)
	}
	return b
}

// copyAnswer moves data to or from the start of a chunk, with the kernel of the GPU that it is mapped for.
func copyAnswer(gpus *gpu.Engine, op xfer.Op, chunk *backend.Region, data []byte) error {
	scratch, err := staging.NewBuffer(answerSize)
	if err != nil {
		return err
	}
	defer scratch.Release()
	if err := gpus.ReachHost(scratch, chunk.Device); err != nil {
		return err
	}
	const half = answerSize / 2 // one piece would go to a copy engine
	plan := &backend.Plan{
		Op: op, RemoteKind: memreg.VRAM, Local: []*backend.Region{scratch}, Remote: []*backend.Region{chunk}, Bytes: answerSize,
		Segments: []backend.Segment{{Local: scratch.Addr, Remote: chunk.Addr, Len: half}, {Local: scratch.Addr + half, Remote: chunk.Addr + half, Len: half}},
	}
	copy(hostmem.Bytes(scratch.Addr, answerSize), data)
	err = gpus.Run(new(sched.Call), plan)
	copy(data, hostmem.Bytes(scratch.Addr, answerSize))
	return err
}

// writeAnswer is the part of the GPU that holds the chunk.
func writeAnswer(gpus *gpu.Engine, chunk *backend.Region) error {
	return copyAnswer(gpus, xfer.Write, chunk, answer(1))
}

// checkAnswer is the other's.
func checkAnswer(gpus *gpu.Engine, chunk *backend.Region) error {
	expect := func(seed byte) error {
		got := make([]byte, answerSize)
		err := copyAnswer(gpus, xfer.Read, chunk, got)
		if err == nil && !bytes.Equal(got, answer(seed)) {
			return errFalseAccess
		}
		return err
	}
	if err := expect(1); err != nil {
		return err
	} else if err := copyAnswer(gpus, xfer.Write, chunk, answer(2)); err != nil {
		return err
	}
	return expect(2)
}

// grantProbe gives the peer a chunk with the answer, on the GPU that holds r. The file keeps it allocated.
func (c *conn) grantProbe(r *backend.Region) (backend.Grant, error) {
	chunk, file, err := createChunk(c.host.GPUs, c.host.GPUs.Opened(r.Device), cuda.ChunkGranularity)
	if err != nil {
		return backend.Grant{}, err
	}
	chunk.Release()
	return backend.Grant{File: file}, nil
}

type gpuPair struct {
	ours   int
	theirs string
}

// prove checks, once for a link, that device reaches the other GPU that holds r. Where
// a GPU has no VMM chunks to test with, the driver's word is all that there is.
func (c *conn) prove(ctx context.Context, device *gpu.Device, r *backend.Region) (failure error) {
	pair := gpuPair{device.Ordinal, r.GPU}
	c.mu.Lock()
	proven := c.proven[pair]
	c.mu.Unlock()
	if proven || r.GPU == device.UUID {
		return nil
	}
	if err := c.peer.Control.RequestGrants(ctx, []backend.GrantRequest{{Region: r, Part: partProbe}}, func(_ int, g backend.Grant, refusal error) {
		if refusal != nil {
			return
		}
		var chunk *backend.Region
		if chunk, failure = importChunk(c.host.GPUs, device, r.GPU, cuda.ChunkGranularity, g.File); failure == nil {
			chunk.Release()
		}
	}); err != nil {
		return &callError{err}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.proven[pair] = failure == nil
	return failure
}

// mapChunk reserves n bytes for device, and has place map one VMM chunk there, until the region is released.
func mapChunk(gpus *gpu.Engine, device *gpu.Device, reach *gpu.Reach, n uint64, place func(*cuda.Chunks) error) (*backend.Region, error) {
	chunks, err := cuda.ReserveChunks(device.Driver, device.Ordinal, n)
	if err != nil {
		return nil, err
	} else if err := place(chunks); err != nil {
		chunks.Free()
		return nil, err
	}
	r := &backend.Region{Desc: memreg.Desc{Addr: chunks.Addr, Len: n, Device: device.Ordinal}, Kind: memreg.VRAM, GPU: device.UUID}
	gpus.Assign(r, device.Ordinal)
	return r, device.SetReach(r, reach, chunks.Free, nil)
}

// createChunk allocates memory that starts with the answer, and the file by which another process imports it.
func createChunk(gpus *gpu.Engine, device *gpu.Device, n uint64) (chunk *backend.Region, file *os.File, err error) {
	chunk, err = mapChunk(gpus, device, &gpu.Reach{Link: gpu.SameGPU, Seamless: true}, n, func(chunks *cuda.Chunks) error {
		err := chunks.Append(n, func(addr uint64) error { return device.Driver.CreateChunk(device.Ordinal, addr, n, true) })
		if err == nil {
			file, err = device.Driver.ExportChunk(device.Ordinal, chunks.Addr)
		}
		return err
	})
	if err != nil {
		return nil, nil, err
	} else if err := writeAnswer(gpus, chunk); err != nil {
		chunk.Release()
		link.CloseFiles(file)
		return nil, nil, err
	}
	return chunk, file, nil
}

// importChunk maps what createChunk made on the GPU with that UUID. If that is not device, it checks the answer.
func importChunk(gpus *gpu.Engine, device *gpu.Device, uuid string, n uint64, file *os.File) (*backend.Region, error) {
	chunk, err := mapChunk(gpus, device, between(device, uuid, ""), n, func(chunks *cuda.Chunks) error {
		return appendImported(device, chunks, n, file)
	})
	if err != nil {
		return nil, explain(device, uuid, err)
	} else if uuid == device.UUID {
		return chunk, nil
	}
	if err := checkAnswer(gpus, chunk); err != nil {
		chunk.Release()
		return nil, err
	}
	return chunk, nil
}
