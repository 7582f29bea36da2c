// Package nvlink moves GPU memory between agents on one host.
//
// The initiator maps the peer's memory, by peer access, CUDA IPC or VMM file
// descriptors, and copies with one kernel launch or a copy engine. Where it
// cannot, the owner helps, through a window in GPU or host memory.
package nvlink

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/relay"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// Name selects this backend in Config.Backends.
const Name = "nvlink"

// What a peer can ask for.
const (
	partLayout     = iota // how to map the region
	partPin               // page-lock DRAM, for a GPU window; the grant has a byte if that is left to partFirstRun
	partGuard             // for process_vm calls on DRAM
	partProbe             // a chunk with a known answer, on the GPU that holds VRAM
	partStarted           // for no region: the grant has a byte if the agent has opened a GPU
	partFirstChunk        // plus i: the file of VMM chunk i
	// partFirstRun, plus a run's first granule times gpu.MaxRun, plus its length less 1: page-lock that run of DRAM.
	partFirstRun = partFirstChunk
)

var (
	toHost   = []backend.Pair{{Local: memreg.VRAM, Remote: memreg.DRAM}}
	fromVRAM = append([]backend.Pair{{Local: memreg.VRAM, Remote: memreg.VRAM}}, toHost...)
	withVRAM = append([]backend.Pair{{Local: memreg.DRAM, Remote: memreg.VRAM}}, fromVRAM...)
)

// Driver describes the backend. CUDA is slow to start, so unless Config.Backends
// names the backend it waits for the first VRAM.
func Driver(host *resources.Host) backend.Driver {
	return backend.Driver{Name: Name, Serves: withVRAM, OneHost: true, Open: func(env backend.Env) (_ backend.Backend, err error) {
		if slices.Contains(env.Named, Name) {
			_, err = cuda.Open()
		}
		return nvlink{host}, err
	}}
}

type nvlink struct{ host *resources.Host }

func (nvlink) Close() {}

func (n nvlink) Connect(peer *backend.Peer) backend.Conn {
	bulk := relay.Shape{Lanes: relay.Lanes(8), Depth: 2, Chunk: 1 << 20} // a chunk takes PCIe longer than its launch
	c := &conn{host: n.host, peer: peer, staged: staged{relay.NewSharedRoute(n.host, peer, bulk)}}
	c.window.conn, c.proven = c, map[gpuPair]bool{}
	c.window.pagesOf = c.window.pinned.Value
	c.bounce = &bounce{host: n.host, process: share.Process{Peer: peer, Part: partGuard}}
	return c
}

type conn struct {
	host   *resources.Host
	peer   *backend.Peer
	window window
	bounce *bounce
	staged staged
	guard  share.Guard

	exported atomic.Pointer[encodedLayout] // the latest

	mu     sync.Mutex
	proven map[gpuPair]bool
}

func (c *conn) Routes() []backend.Offer {
	return []backend.Offer{{Route: &direct{conn: c}}, {Route: &c.window, Serves: fromVRAM}, {Route: c.bounce, Serves: toHost}, {Route: c.staged}}
}

func (c *conn) Grant(r *backend.Region, part uint32) (backend.Grant, error) {
	switch {
	case part == partStarted && len(c.host.GPUs.PCIAddresses()) > 0:
		return backend.Grant{Data: []byte{1}}, nil
	case part == partStarted:
		return backend.Grant{}, nil
	case r == nil:
	case r.Kind == memreg.VRAM && part == partProbe:
		return c.grantProbe(r)
	case r.Kind == memreg.VRAM:
		return c.export(r, part)
	case part == partLayout && c.peer.SameProcess:
		return backend.Grant{Direct: true}, nil
	case part == partLayout:
		return share.Grant(r)
	case part == partGuard:
		return c.guard.Grant()
	case part == partPin || part >= partFirstRun:
		return c.window.pin(r, part)
	}
	return backend.Grant{}, fmt.Errorf("nothing to grant for part %d of %v", part, r)
}

func (c *conn) Accept(lane *backend.Lane) (reply []byte, serve func(), err error) {
	var spec windowSpec
	if err := wire.Unmarshal(lane.Spec, &spec); err != nil {
		return nil, nil, err
	}
	if spec.GPU == "" {
		return relay.AcceptShared(c.host, c.peer, lane)
	}
	serve, err = c.window.accept(lane, spec)
	return nil, serve, err
}

func (c *conn) Close() {
	c.window.close()
	c.bounce.close()
	c.staged.Close()
	c.guard.Close()
}

// staged is the last resort: each side's GPU copies to or from shared host memory.
type staged struct{ relay.Route }

func (staged) Applies(*backend.Plan) bool { return true }

func (staged) Describe(*backend.Plan) backend.Info {
	return relay.Info("staged copy through pinned host memory", gpu.PCIe.GBps/3)
}
