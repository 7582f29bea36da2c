package hostmem

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrFault is a copy that met memory which is unmapped, protected or beyond the end of its file.
var ErrFault = errors.New("a fault")

// Range is the kernel's iovec.
type Range struct{ Addr, Len uint64 }

var self = uintptr(os.Getpid())

// KernelCopy has the kernel copy n bytes, so that bad memory raises no signal.
// It copies from near to far if outward is set, and otherwise back. Each list
// has n bytes in 1 to 1,024 ranges, none of them empty, and may be overwritten.
//
// The kernel pins the pages of each far range, so far should be the shorter list.
func KernelCopy(outward bool, near, far []Range, n uint64) error {
	call, dst, src := uintptr(unix.SYS_PROCESS_VM_READV), near, far
	if outward {
		call, dst, src = unix.SYS_PROCESS_VM_WRITEV, far, near
	}
	copied, _, errno := unix.Syscall6(call, self,
		uintptr(unsafe.Pointer(&near[0])), uintptr(len(near)), uintptr(unsafe.Pointer(&far[0])), uintptr(len(far)), 0)
	if errno == 0 && uint64(copied) == n {
		return nil
	}
	// The memory may yet be good: seccomp can deny the call, and a device's mapping cannot be pinned.
	return copyThroughPipe(dst, src)
}

func copyThroughPipe(dst, src []Range) error {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return os.NewSyscallError("pipe2", err)
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	for len(src) > 0 {
		queued, err := advance(unix.SYS_WRITEV, pipe[1], &src)
		for n := uint64(0); err == nil && queued > 0; queued -= n {
			n, err = advance(unix.SYS_READV, pipe[0], &dst)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// advance makes one readv or writev call, and takes what it moved off the list.
func advance(call uintptr, fd int, list *[]Range) (uint64, error) {
	rest := *list
	moved, _, errno := unix.Syscall(call, uintptr(fd), uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)))
	if errno == unix.EFAULT {
		return 0, fmt.Errorf("%w at or after address %#x", ErrFault, rest[0].Addr)
	} else if errno != 0 {
		return 0, fmt.Errorf("copying through a pipe: %w", errno)
	}
	n := uint64(moved)
	for ; len(rest) > 0 && rest[0].Len <= n; rest = rest[1:] {
		n -= rest[0].Len
	}
	if *list = rest; n > 0 {
		rest[0] = Range{rest[0].Addr + n, rest[0].Len - n}
	}
	return uint64(moved), nil
}
