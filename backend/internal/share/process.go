package share

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/xfer"
)

// Guard is a page at a random address, which the owner maps for one peer.
//
// process_vm calls name their target by PID, and a PID can pass to another
// process at any moment. Each call therefore touches the guard first: in any
// other process that address is not mapped, and the kernel stops there.
type Guard struct {
	once sync.Once
	page unsafe.Pointer
	err  error
}

// Grant answers the request of the peer's Process.
func (g *Guard) Grant() (backend.Grant, error) {
	g.once.Do(func() {
		size := uintptr(os.Getpagesize())
		hint := hostmem.Pointer((1<<40 + rand.Uint64N(1<<45)) &^ uint64(size-1))
		if g.page, g.err = unix.MmapPtr(-1, 0, hint, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); g.err == nil {
			g.err = unix.Madvise(unsafe.Slice((*byte)(g.page), size), unix.MADV_DONTFORK)
		}
	})
	return backend.Grant{Data: binary.LittleEndian.AppendUint64(nil, uint64(uintptr(g.page))), Direct: true}, g.err
}

// Close unmaps the page.
func (g *Guard) Close() {
	if g.page != nil {
		_ = unix.MunmapPtr(g.page, uintptr(os.Getpagesize())) // it is ours, so this cannot fail
	}
}

// Process has the kernel copy straight to or from the peer's process.
type Process struct {
	Peer *backend.Peer
	// Part is what the peer answers with its Guard.
	Part uint32

	granted backend.Cache[bool]
	guard   atomic.Uint64                   // the peer's
	denied  atomic.Pointer[backend.Backoff] // nil unless the latest call was denied
}

var errHidden = errors.New("the peer's process is in another PID namespace, which rules out process_vm_writev; " +
	"share the namespace, or use Alloc memory")

// Check implements part of backend.Route.
func (x *Process) Check(plan *backend.Plan) error {
	if x.Peer.PID == 0 {
		return errHidden
	}
	if denied := x.denied.Load(); denied != nil {
		return denied.Err()
	}
	return x.granted.Check(plan.Remote)
}

// Prepare implements part of backend.Route.
func (x *Process) Prepare(ctx context.Context, plan *backend.Plan) error {
	if err := x.granted.Fill(ctx, x.Peer.Control, plan.Remote, x.Part, func(_ *backend.Region, g backend.Grant) (bool, func(), error) {
		if len(g.Data) != 8 {
			return false, nil, errors.New("a malformed grant")
		}
		x.guard.Store(binary.LittleEndian.Uint64(g.Data))
		return true, nil, nil
	}); err != nil {
		return err
	}
	// Touch the guard alone, to learn whether the call is allowed.
	err := x.Copy(plan.Op, nil)
	if denial := (*deniedError)(nil); errors.As(err, &denial) {
		return denial.why
	} else if err == nil {
		x.denied.Store(nil)
	}
	return err
}

// deniedError is backend.ErrRouteLost, with its reason.
type deniedError struct{ why error }

func (e *deniedError) Error() string { return e.why.Error() }
func (*deniedError) Unwrap() error   { return backend.ErrRouteLost }

// Mechanism names the system call for op.
func Mechanism(op xfer.Op) string { return syscalls[op].name }

// The most segments for Copy, which keeps its lists short, and for CopyMany. The kernel takes one more, for the guard.
const (
	FewSegments  = 16
	ManySegments = 1023
)

// Copy moves a few segments. If the call has been denied since Check, it fails with backend.ErrRouteLost.
func (x *Process) Copy(op xfer.Op, segs []backend.Segment) error {
	var local, remote [1 + FewSegments]hostmem.Range
	return x.call(op, segs, local[:], remote[:])
}

// CopyMany is Copy for longer lists.
func (x *Process) CopyMany(op xfer.Op, segs []backend.Segment) error {
	var local, remote [1 + ManySegments]hostmem.Range
	return x.call(op, segs, local[:], remote[:])
}

var syscalls = [...]struct {
	name string
	trap uintptr
}{
	xfer.Read:  {"process_vm_readv", unix.SYS_PROCESS_VM_READV},
	xfer.Write: {"process_vm_writev", unix.SYS_PROCESS_VM_WRITEV},
}

// guardByte is our end of the touch on the guard. Its value means nothing.
var guardByte [1]byte

func (x *Process) call(op xfer.Op, segs []backend.Segment, local, remote []hostmem.Range) error {
	local[0], remote[0] = hostmem.Range{Addr: hostmem.Addr(guardByte[:]), Len: 1}, hostmem.Range{Addr: x.guard.Load(), Len: 1}
	want := uint64(1)
	for i := range segs {
		s := &segs[i]
		local[1+i], remote[1+i] = hostmem.Range{Addr: s.Local, Len: s.Len}, hostmem.Range{Addr: s.Remote, Len: s.Len}
		want += s.Len
	}
	count, call := uintptr(1+len(segs)), &syscalls[op]
	n, _, errno := unix.Syscall6(call.trap, uintptr(x.Peer.PID),
		uintptr(unsafe.Pointer(&local[0])), count, uintptr(unsafe.Pointer(&remote[0])), count, 0)
	switch {
	case errno == 0 && uint64(n) == want:
		return nil
	case errno == unix.ESRCH || errno == unix.EFAULT:
		return xfer.Errorf(xfer.ErrPeerDown, "%s: its process or its agent is gone", call.name)
	case errno == unix.EPERM || errno == unix.ENOSYS || errno == unix.EACCES:
		why := fmt.Errorf("%s is denied (%w), as seccomp and Yama can do; grant CAP_SYS_PTRACE, or use Alloc memory", call.name, errno)
		x.denied.Store(new(cmp.Or(x.denied.Load(), new(backend.Backoff)).Next(why)))
		return &deniedError{why}
	case errno != 0:
		return xfer.Errorf(xfer.ErrFault, "%s: %w", call.name, errno)
	}
	return xfer.Errorf(xfer.ErrFault, "%s stopped after %d of %d bytes: memory is read-only, or was unmapped while registered",
		call.name, n-1, want-1)
}
