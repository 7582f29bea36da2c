//go:build cgo

package ucx

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/internal/staging"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/topo"
	"github.com/ferryxfer/ferry/internal/ucp"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// Version loads UCX and returns its version.
func Version() (string, error) { return ucp.Load() }

// New makes the backend. UCX starts when a transfer first needs it.
func New(host *backend.Host) backend.Backend { return &ucx{host: host} }

type ucx struct {
	host *backend.Host

	once    sync.Once
	context *ucp.Context
	err     error
	// probe is a page that an initiator reads, to prove an endpoint before it trusts it.
	probe *memreg.Region
}

func (u *ucx) start() error {
	u.once.Do(func() {
		nics := topo.NICs(sysfs)
		if len(nics) > 0 && !canLock(minLocked) {
			if u.err = CheckLockLimit(); u.err != nil {
				return
			}
		}
		nearest := topo.Nearest(sysfs, nics, u.host.GPUs.PCIAddresses())
		version, _ := Version() // NewContext fails in the same way
		if u.context, u.err = ucp.NewContext(settings(version, slices.Contains(u.host.Named, Name), nics, nearest, os.Getenv)); u.err != nil {
			return
		}
		if u.probe, u.err = staging.NewBuffer(4096); u.err == nil {
			_, u.err = u.register(u.probe)
		}
	})
	return u.err
}

func (u *ucx) Close() {
	if u.probe != nil {
		u.probe.Forget()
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

// registered returns what register kept, or neither if it has not been called.
func (u *ucx) registered(r *memreg.Region) (*registration, error) {
	switch kept := r.Kept(u).(type) {
	case *registration:
		return kept, nil
	case error:
		return nil, kept
	}
	return nil, nil
}

// register makes r known to the NICs until it is forgotten.
func (u *ucx) register(r *memreg.Region) (*registration, error) {
	if r.Kept(u) == nil {
		if reg, err := u.mapRegion(r); err != nil {
			r.Keep(u, err, nil)
		} else {
			r.Keep(u, reg, func() { u.context.Unmap(reg.mem) })
		}
	}
	return u.registered(r)
}

func (u *ucx) mapRegion(r *memreg.Region) (reg *registration, err error) {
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
	c.packed = newPacked(c)
	return c
}

// conn has workers of its own for one peer. Closing the one that the peer is
// connected to ends its access whatever the transport, and a stalled peer holds up no other.
type conn struct {
	*ucx
	peer   *backend.Peer
	packed *packed
	out    dialer // to the peer's memory

	mu sync.Mutex
	in *worker // for the peer to connect to
}

func (c *conn) Routes() []backend.Route {
	return []backend.Route{&direct{c, false}, c.packed, &direct{c, true}}
}

// What a peer can ask for.
const (
	partKey    = iota
	partWorker // a site, which has nothing to do with the region
)

// site is memory, and the worker through which it is reached.
type site struct {
	Worker []byte `msgpack:"worker"`
	Addr   uint64 `msgpack:"addr"`
	Key    []byte `msgpack:"key"`
}

func (c *conn) site(w *worker, r *memreg.Region) ([]byte, error) {
	reg, err := c.register(r)
	if err != nil {
		return nil, err
	}
	return wire.Marshal(&site{w.address, r.Addr, reg.key}), nil
}

func (c *conn) listener() (w *worker, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.in == nil {
		c.in, err = c.newWorker()
	}
	return c.in, err
}

func (c *conn) Grant(r *memreg.Region, part uint32) (backend.Grant, error) {
	w, err := c.listener()
	if err != nil {
		return backend.Grant{}, err
	}
	if part == partWorker {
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
