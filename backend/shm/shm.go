// Package shm moves host memory between agents on one host, on several threads.
//
// Memory from Alloc is mapped and copied. Other memory goes by process_vm_writev
// and process_vm_readv, or is packed through a shared window where blocks are
// small or those calls are denied.
package shm

import (
	"fmt"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/relay"
	"github.com/ferryxfer/ferry/backend/internal/share"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/memreg"
)

// Name selects this backend in Config.Backends.
const Name = "shm"

// What a peer can ask for.
const (
	partAddress = iota // it is in our process
	partFile
	partGuard
)

// Driver describes the backend.
func Driver(host *resources.Host) backend.Driver {
	return backend.Driver{
		Name: Name, Serves: backend.Pairs(memreg.DRAM, memreg.VRAM), OneHost: true,
		Open: func(backend.Env) (backend.Backend, error) {
			s := &shm{host: host}
			s.workers.more.L = &s.workers.queue
			return s, nil
		},
	}
}

type shm struct {
	host    *resources.Host
	workers workers
}

func (s *shm) Close() { s.workers.close() }

func (s *shm) Connect(peer *backend.Peer) backend.Conn {
	bulk := relay.Shape{Lanes: relay.Lanes(8), Depth: 4, Chunk: 256 << 10} // a lane's window stays in cache
	return &conn{shm: s, peer: peer, packed: packed{relay.NewSharedRoute(s.host, peer, bulk)}}
}

type conn struct {
	*shm
	peer   *backend.Peer
	packed packed
	guard  share.Guard
}

func (c *conn) Routes() []backend.Offer {
	across := &crossProcess{share.Process{Peer: c.peer, Part: partGuard}, &c.workers}
	return []backend.Offer{{Route: &mapped{conn: c}, Serves: hostOnly}, {Route: across, Serves: hostOnly}, {Route: c.packed}}
}

var hostOnly = backend.Pairs(memreg.DRAM)

func (c *conn) Grant(r *backend.Region, part uint32) (backend.Grant, error) {
	switch {
	case r == nil || r.Kind != memreg.DRAM:
	case part == partAddress && c.peer.SameProcess:
		return backend.Grant{Direct: true}, nil
	case part == partFile:
		return share.Grant(r)
	case part == partGuard:
		return c.guard.Grant()
	}
	return backend.Grant{}, fmt.Errorf("nothing to grant for part %d of %v", part, r)
}

func (c *conn) Accept(lane *backend.Lane) (reply []byte, serve func(), err error) {
	return relay.AcceptShared(c.host, c.peer, lane)
}

func (c *conn) Close() {
	c.packed.Close()
	c.guard.Close()
}

// packed also takes VRAM, for agents without the nvlink backend.
type packed struct{ relay.Route }

func (packed) Applies(*backend.Plan) bool { return true }

func (packed) Describe(plan *backend.Plan) backend.Info {
	if !plan.HasVRAM() {
		return relay.Info("packed through shared memory", 15)
	}
	return relay.Info("staged through shared memory", 15)
}
