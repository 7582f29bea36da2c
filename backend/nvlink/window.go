package nvlink

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/relay"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// window moves our VRAM to or from memory of another process that we cannot map:
// ordinary DRAM, which only its owner can page-lock, and VRAM that cannot be
// exported to us. The owner copies, against a window in our GPU's memory rather than
// our buffer itself, so that a stalled owner can never touch the buffer of a request that has ended.
type window struct {
	conn    *conn
	pinned  backend.Cache[*gpu.Pages] // what the peer has page-locked of its DRAM
	pagesOf func(*backend.Region) *gpu.Pages

	mu     sync.Mutex
	groups map[windowKey]*relay.Group

	passedOver atomic.Bool                // by a short transfer
	peerGPU    atomic.Pointer[gpu.Device] // as owner: the GPU that has mapped the peer's latest window for DRAM
}

// Kernels of two processes take turns on a GPU, at some 300 µs a turn, so a list
// wants few chunks. Copy engines overlap, so long pieces want short ones.
var (
	listShape  = relay.Shape{Lanes: 1, Depth: 2, Chunk: 64 << 20, Spin: 500 * time.Microsecond}
	pieceShape = relay.Shape{Lanes: 2, Depth: 2, Chunk: 8 << 20, Spin: 500 * time.Microsecond}
)

type windowKey struct {
	ordinal int    // of our GPU
	theirs  string // the UUID of the peer's, or empty for DRAM
	shape   *relay.Shape
}

// windowSpec extends relay.Shape, which opens a lane through host memory.
type windowSpec struct {
	relay.Shape `msgpack:",inline"`
	GPU         string `msgpack:"gpu"` // that holds the window
	// For is the GPU that holds the owner's memory, unless that is DRAM.
	For string `msgpack:"for"`
}

const longList = 16 << 20

// Applies leaves short transfers with DRAM to host staging, which spares the GPU a switch between contexts.
func (w *window) Applies(plan *backend.Plan) bool {
	oneGPU := func(regions []*backend.Region) bool {
		return !slices.ContainsFunc(regions, func(r *backend.Region) bool { return r.GPU != regions[0].GPU })
	}
	return (plan.RemoteKind == memreg.VRAM || plan.Bytes >= longList || plan.Bytes >= 1<<20 && !gpu.PCIe.UsesKernel(plan)) &&
		oneGPU(plan.Local) && oneGPU(plan.Remote)
}

func (w *window) group(plan *backend.Plan) *relay.Group {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := windowKey{plan.Local[0].Device, plan.Remote[0].GPU, &pieceShape}
	if plan.Bytes >= longList && gpu.PCIe.UsesKernel(plan) {
		key.shape = &listShape
	}
	if w.groups[key] == nil {
		if w.groups == nil {
			w.groups = map[windowKey]*relay.Group{}
		}
		device := w.conn.host.GPUs.Opened(key.ordinal)
		w.groups[key] = relay.NewGroup(w.conn.host, w.conn.peer, *key.shape,
			func(ctx context.Context, shape relay.Shape) (net.Conn, relay.Carrier, error) {
				return w.open(ctx, device, key.theirs, shape)
			})
	}
	return w.groups[key]
}

func (w *window) Check(plan *backend.Plan) error {
	if err := w.group(plan).Check(); err != nil || plan.RemoteKind == memreg.VRAM {
		return err
	} else if err := w.pinned.Check(plan.Remote); err != nil {
		return err
	}
	return gpu.HostSide{Plan: plan, PagesOf: w.pagesOf}.Check()
}

func (w *window) Prepare(ctx context.Context, plan *backend.Plan) error {
	if err := w.awaitLanes(ctx, plan); err != nil || plan.RemoteKind == memreg.VRAM {
		return err
	}
	if err := w.pinned.Fill(ctx, w.conn.peer.Control, plan.Remote, partPin, func(r *backend.Region, g backend.Grant) (*gpu.Pages, func(), error) {
		if len(g.Data) == 0 {
			return nil, nil, nil
		}
		return w.remotePages(r), nil, nil
	}); err != nil {
		return err
	}
	return gpu.HostSide{Plan: plan, PagesOf: w.pagesOf}.Prepare(ctx, false)
}

const errStarting = backend.Expected("the peer has not started on the GPU yet")

// awaitLanes spares short transfers the 200 ms that an owner takes to start on a GPU. They are
// staged meanwhile. The first does not even begin that start, which would slow the staging's own.
func (w *window) awaitLanes(ctx context.Context, plan *backend.Plan) error {
	group := w.group(plan)
	if plan.RemoteKind == memreg.VRAM || plan.Bytes >= longList || group.Check() == nil {
		return group.Prepare(ctx)
	}
	started := false
	if err := w.conn.peer.Control.RequestGrants(ctx, []backend.GrantRequest{{Part: partStarted}}, func(_ int, g backend.Grant, _ error) {
		started = len(g.Data) > 0
	}); err != nil {
		return err
	} else if started {
		return group.Prepare(ctx)
	}
	if w.passedOver.Swap(true) {
		group.Begin()
	}
	return errStarting
}

// remotePages has the peer lock a large region bit by bit. Doing so ahead of the
// chunks lets a failure still become a fallback, and a sparse request take another route.
func (w *window) remotePages(r *backend.Region) (pages *gpu.Pages) {
	peer := w.conn.peer
	pages = gpu.NewPages(peer.Context, r.Desc, func(ctx context.Context, runs []gpu.Run) (refused error) {
		requests := make([]backend.GrantRequest, len(runs))
		for i, run := range runs {
			requests[i] = backend.GrantRequest{Region: r, Part: partFirstRun + run.First*gpu.MaxRun + run.Count - 1}
		}
		err := peer.Control.RequestGrants(ctx, requests, func(i int, _ backend.Grant, refusal error) {
			if refused = cmp.Or(refused, refusal); refusal == nil {
				pages.Mark(runs[i], r.End())
			}
		})
		return cmp.Or(err, refused)
	})
	return pages
}

func (*window) Describe(plan *backend.Plan) backend.Info {
	if plan.RemoteKind == memreg.VRAM {
		return relay.Info("GPU copy by the owner, through a GPU window", gpu.NVLink.GBps/2)
	}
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

// open makes a window, which lives until both processes have unmapped it.
func (w *window) open(ctx context.Context, device *gpu.Device, theirs string, shape relay.Shape) (net.Conn, relay.Carrier, error) {
	host := w.conn.host
	release, err := host.Staging.Reserve(memreg.VRAM, shape.WindowSize())
	if err != nil {
		return nil, nil, err
	}
	chunk, file, err := createChunk(host.GPUs, device, shape.WindowSize())
	if err != nil {
		release()
		return nil, nil, err
	}
	chunk.OnRelease(release)
	lane := &backend.Lane{File: file, Spec: wire.Marshal(&windowSpec{shape, device.UUID, theirs})}
	if _, err := w.conn.peer.Control.OpenLane(ctx, lane); err != nil {
		chunk.Release()
		return nil, nil, err
	}
	return lane.Conn, &relay.Window{Region: chunk, Shape: shape}, nil
}

func (w *window) accept(lane *backend.Lane, spec windowSpec) (serve func(), err error) {
	if err := spec.Check(64 << 20); err != nil {
		return nil, err
	}
	host := w.conn.host
	device, err := host.GPUs.Device(gpu.Nearest(cmp.Or(spec.For, spec.GPU)))
	if err != nil {
		return nil, err
	}
	chunk, err := importChunk(host.GPUs, device, spec.GPU, spec.WindowSize(), lane.File)
	if err != nil {
		return nil, err
	}
	if spec.For == "" {
		w.peerGPU.Store(device)
	}
	return func() {
		relay.Serve(host, w.conn.peer, lane.Conn, spec.Shape, &relay.Window{Region: chunk, Shape: spec.Shape})
	}, nil
}

// pin is the owner's answer to partPin and the runs.
func (w *window) pin(r *backend.Region, part uint32) (backend.Grant, error) {
	device := w.peerGPU.Load()
	if device == nil {
		return backend.Grant{}, errors.New("no GPU window is open")
	} else if err := w.conn.host.GPUs.ReachHost(r, device.Ordinal); err != nil {
		return backend.Grant{}, err
	}
	switch reach, _ := device.Reach(r); {
	case reach.Pages == nil:
		return backend.Grant{}, nil
	case part == partPin:
		return backend.Grant{Data: []byte{1}}, nil
	default:
		part -= partFirstRun
		return backend.Grant{}, reach.Pages.Lock(w.conn.peer.Context, []gpu.Run{{First: part / gpu.MaxRun, Count: part%gpu.MaxRun + 1}})
	}
}
