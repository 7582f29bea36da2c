package shm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// guard is a page at a random address, which the owner maps for one peer.
//
// process_vm calls name their target by PID, and a PID can pass to another
// process at any moment. Each call therefore touches the guard first: in any
// other process that address is not mapped, and the kernel stops there.
type guard struct {
	once sync.Once
	page unsafe.Pointer
	err  error
}

func (g *guard) grant() (backend.Grant, error) {
	g.once.Do(func() {
		size := uintptr(os.Getpagesize())
		hint := hostmem.Pointer((1<<40 + rand.Uint64N(1<<45)) &^ uint64(size-1))
		if g.page, g.err = unix.MmapPtr(-1, 0, hint, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); g.err == nil {
			g.err = unix.Madvise(unsafe.Slice((*byte)(g.page), size), unix.MADV_DONTFORK)
		}
	})
	return backend.Grant{Data: binary.LittleEndian.AppendUint64(nil, uint64(uintptr(g.page))), Direct: true}, g.err
}

func (g *guard) close() {
	if g.page != nil {
		_ = unix.MunmapPtr(g.page, uintptr(os.Getpagesize())) // it is ours, so this cannot fail
	}
}

// crossProcess has the kernel copy straight to or from the peer's process.
type crossProcess struct {
	conn   *conn
	guard  atomic.Uint64         // the peer's
	denied atomic.Pointer[error] // once set, the route is never used again
}

const packBelow = 8 << 10

// Applies leaves lists of small blocks to packing: the kernel pins pages for each block.
func (x *crossProcess) Applies(plan *xfer.Plan) bool {
	n := uint64(len(plan.Segments))
	return !plan.HasVRAM() && (n <= 32 || plan.Bytes >= n*packBelow)
}

var errHidden = errors.New("the peer's process is in another PID namespace, which rules out process_vm_writev; " +
	"share the namespace, or use Alloc memory")

func (x *crossProcess) Check(plan *xfer.Plan) error {
	if x.conn.peer.PID == 0 {
		return errHidden
	}
	if denied := x.denied.Load(); denied != nil {
		return *denied
	}
	return backend.CheckKept(plan, x)
}

func (x *crossProcess) Prepare(ctx context.Context, plan *xfer.Plan) error {
	if err := x.conn.peer.AskAndKeep(ctx, Name, plan, x, partGuard, func(_ *memreg.Region, g backend.Grant) (any, func(), error) {
		if len(g.Data) != 8 {
			return nil, nil, errors.New("a malformed grant")
		}
		x.guard.Store(binary.LittleEndian.Uint64(g.Data))
		return true, nil, nil
	}); err != nil {
		return err
	}
	// Touch the guard alone, to learn whether the call is allowed.
	if err := x.transfer(plan.Op, nil); err != nil && !errors.Is(err, backend.ErrRouteLost) {
		return err
	}
	return x.Check(plan)
}

func (*crossProcess) Describe(plan *xfer.Plan) backend.Info {
	return backend.Info{Mechanism: syscalls[plan.Op].name, Latency: time.Microsecond, PerSegment: 150 * time.Nanosecond, GBps: 20}
}

const inlineSegs = 16

func (x *crossProcess) Start(job *backend.Job) {
	if plan := job.Plan; plan.Bytes <= 128<<10 && len(plan.Segments) <= inlineSegs {
		job.Finish(x.transfer(plan.Op, plan.Segments))
		return
	}
	x.conn.workers.start(taskOf(job, x))
}

func (*crossProcess) Reap() {}

func (x *crossProcess) copy(t *task, segs []xfer.Segment) error {
	var local, remote [1 + maxChunkSegs]iovec
	return x.call(t.job.Plan.Op, segs, local[:], remote[:])
}

func (x *crossProcess) transfer(op xfer.Op, segs []xfer.Segment) error {
	var local, remote [1 + inlineSegs]iovec
	return x.call(op, segs, local[:], remote[:])
}

type iovec struct{ base, len uint64 }

var syscalls = [...]struct {
	name string
	trap uintptr
}{
	xfer.Read:  {"process_vm_readv", unix.SYS_PROCESS_VM_READV},
	xfer.Write: {"process_vm_writev", unix.SYS_PROCESS_VM_WRITEV},
}

// guardByte is our end of the touch on the guard. Its value means nothing.
var guardByte [1]byte

func (x *crossProcess) call(op xfer.Op, segs []xfer.Segment, local, remote []iovec) error {
	local[0], remote[0] = iovec{hostmem.Addr(guardByte[:]), 1}, iovec{x.guard.Load(), 1}
	want := uint64(1)
	for i := range segs {
		s := &segs[i]
		local[1+i], remote[1+i] = iovec{s.Local, s.Len}, iovec{s.Remote, s.Len}
		want += s.Len
	}
	count, call := uintptr(1+len(segs)), &syscalls[op]
	n, _, errno := unix.Syscall6(call.trap, uintptr(x.conn.peer.PID),
		uintptr(unsafe.Pointer(&local[0])), count, uintptr(unsafe.Pointer(&remote[0])), count, 0)
	switch {
	case errno == 0 && uint64(n) == want:
		return nil
	case errno == unix.ESRCH || errno == unix.EFAULT:
		return xfer.Errorf(xfer.ErrPeerDown, "%s: its process or its agent is gone", call.name)
	case errno == unix.EPERM || errno == unix.ENOSYS || errno == unix.EACCES:
		why := fmt.Errorf("%s is denied (%w), as seccomp and Yama can do; grant CAP_SYS_PTRACE, or use Alloc memory", call.name, errno)
		x.denied.Store(&why)
		return backend.ErrRouteLost
	case errno != 0:
		return xfer.Errorf(xfer.ErrFault, "%s: %w", call.name, errno)
	}
	return xfer.Errorf(xfer.ErrFault, "%s stopped after %d of %d bytes: memory is read-only, or was unmapped while registered",
		call.name, n-1, want-1)
}
