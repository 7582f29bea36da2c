//go:build cgo

package ucx

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/staging"
	"github.com/ferryxfer/ferry/internal/topo"
	"github.com/ferryxfer/ferry/internal/ucp"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// Version loads UCX and returns its version.
func Version() (string, error) { return ucp.Load() }

func open(host *resources.Host, emulated bool) (backend.Backend, error) {
	return &ucx{host: host, loopback: emulated}, nil
}

type ucx struct {
	host       *resources.Host
	loopback   bool // UCX's TCP stands in for RDMA
	registered backend.Cache[*registration]

	mu      sync.Mutex // held while UCX starts
	context *ucp.Context
	// probe is a page that an initiator reads, to prove an endpoint before it trusts it.
	probe *backend.Region
}

// start starts UCX, unless that has been done. After a failure it can be called again.
func (u *ucx) start() (err error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.context == nil {
		nics := topo.NICs(sysfs)
		if !u.loopback && !canLock(minLocked) {
			if err := CheckLockLimit(); err != nil {
				return err
			}
		}
		nearest := topo.Nearest(sysfs, nics, u.host.GPUs.PCIAddresses())
		version, _ := Version() // NewContext fails in the same way
		started, err := ucp.NewContext(settings(version, u.loopback, nearest, os.Getenv))
		if err != nil {
			return err
		}
		u.context = started
	}
	if u.probe == nil {
		if u.probe, err = staging.NewBuffer(4096); err != nil {
			return err
		}
	}
	_, err = u.register(u.probe)
	return err
}

func (u *ucx) Close() {
	if u.probe != nil {
		u.probe.Release()
	}
	if u.context != nil {
		u.context.Close()
	}
}

// registration is kept with one of our regions.
type registration struct {
	mem ucp.Mem
	key []byte
}

// register makes r known to the NICs until it is released.
func (u *ucx) register(r *backend.Region) (*registration, error) {
	if reg, _ := u.registered.Get(r); reg != nil {
		return reg, nil
	}
	reg, err := u.mapRegion(r)
	if err := u.registered.Put(r, reg, func() { u.context.Unmap(reg.mem) }, err); err != nil {
		return nil, err
	}
	return u.registered.Value(r), nil
}

func (u *ucx) mapRegion(r *backend.Region) (reg *registration, err error) {
	reg = new(registration)
	if r.Kind == memreg.DRAM {
		reg.mem, reg.key, err = u.context.Map(r.Addr, r.Len, false)
		return reg, withLockLimit(err)
	}
	if !u.context.CUDA {
		return nil, errors.New("this UCX has no CUDA support, so VRAM is staged")
	}
	if ctxErr := u.host.GPUs.Opened(r.Device).Driver.Within(r.Device, func() {
		reg.mem, reg.key, err = u.context.Map(r.Addr, r.Len, true)
	}); ctxErr != nil {
		return nil, ctxErr
	}
	// UCX would copy what no NIC has registered through small buffers, at 0.3 GB/s.
	if domains, _ := ucp.CheckKey(reg.key); err == nil && domains == 0 {
		u.context.Unmap(reg.mem)
		err = errors.New("no NIC can reach it")
	}
	if err != nil {
		return nil, fmt.Errorf("no GPUDirect RDMA, so VRAM is staged; load nvidia-peermem, or use a kernel with dma-buf (%w)", err)
	}
	return reg, nil
}

// minLocked is room for UCX's own buffers. Without it UCX starts, and then
// retries its allocations for ever, with a line in the log for each.
const minLocked = 128 << 20

// canLock asks the kernel, which also knows the process's privileges. It touches no page.
func canLock(n uint64) bool {
	mem, err := hostmem.Map(n)
	if err != nil {
		return false
	}
	defer hostmem.Unmap(mem)
	const onFault = 1
	_, _, errno := unix.Syscall(unix.SYS_MLOCK2, uintptr(hostmem.Addr(mem)), uintptr(n), onFault)
	return errno != unix.ENOMEM && errno != unix.EPERM
}

func withLockLimit(err error) error {
	if limited := CheckLockLimit(); err != nil && limited != nil {
		return fmt.Errorf("%w; %w", err, limited)
	}
	return err
}

func (u *ucx) Connect(peer *backend.Peer) backend.Conn {
	c := &conn{ucx: u, peer: peer}
	if u.loopback && !peer.SameHost {
		c.off = backend.Expected("with no RDMA device in use, UCX runs only on loopback")
	}
	c.packed = newPacked(c)
	return c
}

// conn has workers of its own for one peer. Closing the one that the peer is
// connected to ends its access whatever the transport, and a stalled peer holds up no other.
type conn struct {
	*ucx
	peer   *backend.Peer
	packed *packed
	out    dialer                 // to the peer's memory
	keys   backend.Cache[ucp.Key] // of its regions, for that worker
	off    error                  // why UCX cannot reach this peer at all

	mu sync.Mutex
	in *worker // for the peer to connect to
}

func (c *conn) Routes() []backend.Offer {
	return []backend.Offer{{Route: &direct{c, false}}, {Route: c.packed}, {Route: &direct{c, true}}}
}

// What a peer can ask for.
const (
	partKey    = iota
	partWorker // a site, which belongs to no region
)

// site is memory, and the worker through which it is reached.
type site struct {
	Worker []byte `msgpack:"worker"`
	Addr   uint64 `msgpack:"addr"`
	Key    []byte `msgpack:"key"`
}

func (c *conn) site(w *worker, r *backend.Region) ([]byte, error) {
	reg, err := c.register(r)
	if err != nil {
		return nil, err
	}
	return wire.Marshal(&site{w.address, r.Addr, reg.key}), nil
}

func (c *conn) listener() (w *worker, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.off != nil {
		return nil, c.off
	} else if c.in == nil {
		c.in, err = c.newWorker()
	}
	return c.in, err
}

func (c *conn) Grant(r *backend.Region, part uint32) (backend.Grant, error) {
	w, err := c.listener()
	if err != nil {
		return backend.Grant{}, err
	}
	if part == partWorker || r == nil {
		data, err := c.site(w, c.probe)
		return backend.Grant{Data: data}, err
	}
	reg, err := c.register(r)
	if err != nil {
		return backend.Grant{}, err
	}
	return backend.Grant{Data: reg.key, Direct: true}, nil
}

func (c *conn) Close() {
	c.packed.Close()
	c.out.close()
	if c.in != nil {
		c.in.close()
	}
}
