package nvlink

import (
	"context"
	"errors"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/relay"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// window moves our VRAM to or from ordinary DRAM of another process. Only the
// owner can page-lock that memory, so it has to drive the PCIe copy. It does so
// against a window in our GPU's memory rather than our buffer itself, so that a
// stalled owner can never touch the buffer of a request that has ended.
type window struct {
	conn   *conn
	pinned backend.Cache[bool] // the peer's regions that it has page-locked

	mu     sync.Mutex
	groups map[windowKey]*relay.Group

	peerGPU atomic.Pointer[gpu.Device] // as owner: the GPU of the peer's latest window
}

// Kernels of two processes take turns on a GPU, at some 300 µs a turn, so a list
// wants few chunks. Copy engines overlap, so long pieces want short ones.
var (
	listShape  = relay.Shape{Lanes: 1, Depth: 2, Chunk: 64 << 20, Spin: 500 * time.Microsecond}
	pieceShape = relay.Shape{Lanes: 2, Depth: 2, Chunk: 8 << 20, Spin: 500 * time.Microsecond}
)

type windowKey struct {
	ordinal int // of our GPU
	shape   *relay.Shape
}

// windowSpec extends relay.Shape, which opens a lane through host memory.
type windowSpec struct {
	relay.Shape `msgpack:",inline"`
	GPU         string `msgpack:"gpu"`
}

// Applies leaves short transfers to host staging, which spares the GPU a switch between contexts.
func (w *window) Applies(plan *backend.Plan) bool {
	return (plan.Bytes >= 16<<20 || plan.Bytes >= 1<<20 && !gpu.PCIe.UsesKernel(plan)) &&
		!slices.ContainsFunc(plan.Local, func(r *backend.Region) bool { return r.Device != plan.Local[0].Device })
}

func (w *window) group(plan *backend.Plan) *relay.Group {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := windowKey{plan.Local[0].Device, &pieceShape}
	if gpu.PCIe.UsesKernel(plan) {
		key.shape = &listShape
	}
	if w.groups[key] == nil {
		if w.groups == nil {
			w.groups = map[windowKey]*relay.Group{}
		}
		device := w.conn.host.GPUs.Opened(key.ordinal)
		w.groups[key] = relay.NewGroup(w.conn.host, w.conn.peer, *key.shape,
			func(ctx context.Context, shape relay.Shape) (net.Conn, relay.Carrier, error) {
				return w.open(ctx, device, shape)
			})
	}
	return w.groups[key]
}

func (w *window) Check(plan *backend.Plan) error {
	if err := w.group(plan).Check(); err != nil {
		return err
	}
	return w.pinned.Check(plan.Remote)
}

func (w *window) Prepare(ctx context.Context, plan *backend.Plan) error {
	if err := w.group(plan).Prepare(ctx); err != nil {
		return err
	}
	return w.pinned.Fill(ctx, w.conn.peer.Control, plan.Remote, partPin,
		func(*backend.Region, backend.Grant) (bool, func(), error) { return true, nil, nil })
}

func (*window) Describe(*backend.Plan) backend.Info {
	return relay.Info("PCIe copy by the owner, through a GPU window", gpu.PCIe.GBps)
}

func (w *window) Start(job *backend.Job) { w.group(job.Plan).Start(job) }

func (w *window) each(f func(*relay.Group)) {
	w.mu.Lock()
	groups := slices.Collect(maps.Values(w.groups))
	w.mu.Unlock()
	for _, g := range groups {
		f(g)
	}
}

func (w *window) Cancel(job *backend.Job) { w.each(func(g *relay.Group) { g.Cancel(job) }) }

func (w *window) close() { w.each((*relay.Group).Close) }

// newWindow maps one VMM chunk, which lives until both processes have unmapped it.
func newWindow(device *gpu.Device, shape relay.Shape, place func(*cuda.Chunks) error) (*relay.Window, error) {
	chunks, err := cuda.ReserveChunks(device.Driver, device.Ordinal, shape.WindowSize())
	if err != nil {
		return nil, err
	}
	if err := place(chunks); err != nil {
		chunks.Free()
		return nil, err
	}
	r := &backend.Region{Desc: memreg.Desc{Addr: chunks.Addr, Len: chunks.Size, Device: device.Ordinal}, Kind: memreg.VRAM, GPU: device.UUID}
	return &relay.Window{Region: r, Shape: shape}, device.SetReach(r, &gpu.Reach{Link: gpu.SameGPU, Seamless: true}, chunks.Free, nil)
}

func (w *window) open(ctx context.Context, device *gpu.Device, shape relay.Shape) (net.Conn, relay.Carrier, error) {
	host, n := w.conn.host, shape.WindowSize()
	release, err := host.Staging.Reserve(memreg.VRAM, n)
	if err != nil {
		return nil, nil, err
	}
	var file *os.File
	win, err := newWindow(device, shape, func(chunks *cuda.Chunks) error {
		err := chunks.Append(n, func(addr uint64) error { return device.Driver.CreateChunk(device.Ordinal, addr, n, true) })
		if err == nil {
			file, err = device.Driver.ExportChunk(device.Ordinal, chunks.Addr)
		}
		return err
	})
	if err != nil {
		release()
		return nil, nil, err
	}
	win.Region.OnRelease(release)
	lane := &backend.Lane{File: file, Spec: wire.Marshal(&windowSpec{shape, device.UUID})}
	if _, err := w.conn.peer.Control.OpenLane(ctx, lane); err != nil {
		win.Close()
		return nil, nil, err
	}
	return lane.Conn, win, nil
}

func (w *window) accept(lane *backend.Lane, spec windowSpec) (serve func(), err error) {
	if err := spec.Check(64 << 20); err != nil {
		return nil, err
	}
	device, err := w.conn.host.GPUs.Device(gpu.Nearest(spec.GPU))
	if err != nil {
		return nil, err
	}
	win, err := newWindow(device, spec.Shape, func(chunks *cuda.Chunks) error {
		return appendImported(device, chunks, chunks.Size, lane.File)
	})
	if err != nil {
		return nil, err
	}
	w.peerGPU.Store(device)
	return func() { relay.Serve(w.conn.host, w.conn.peer, lane.Conn, spec.Shape, win) }, nil
}

// pin page-locks r ahead of the first chunk, so that a failure can still become a fallback.
func (w *window) pin(r *backend.Region) error {
	device := w.peerGPU.Load()
	if device == nil {
		return errors.New("no GPU window is open")
	}
	return w.conn.host.GPUs.ReachHost(r, device.Ordinal)
}
