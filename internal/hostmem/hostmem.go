// Package hostmem maps, shares and copies host memory outside Go's heap.
// A forked child inherits none of its mappings or files.
package hostmem

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// Pointer turns an address that the caller knows to be mapped into a pointer.
//
//go:nocheckptr
func Pointer(addr uint64) unsafe.Pointer {
	return unsafe.Add(nil, addr)
}

// Bytes is the n bytes at addr.
//
//go:nocheckptr
func Bytes(addr, n uint64) []byte { return unsafe.Slice((*byte)(Pointer(addr)), n) }

// Addr is the address of b's first byte.
func Addr(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// Copy is memmove. Like DMA it is hidden from the race detector, which cannot
// see the ordering that a notification through shared memory gives.
func Copy(dst, src, n uint64) { memmove(Pointer(dst), Pointer(src), uintptr(n)) }

// The built-in copy reports to the detector even under go:norace.
//
//go:linkname memmove runtime.memmove
func memmove(dst, src unsafe.Pointer, n uintptr)

// Map returns n zeroed bytes of private memory.
func Map(n uint64) ([]byte, error) {
	return mmap(-1, n, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// mmap asks for an address far from those that the kernel hands out. It would
// otherwise fill the hole left by memory that was unmapped while registered, and
// a peer's write there would land in ferry's buffers rather than fail.
func mmap(fd int, n uint64, flags int) ([]byte, error) {
	const first, span, hugePage = 1 << 46, 1 << 44, 2 << 20
	hint := Pointer(first + rand.Uint64N(span)&^(hugePage-1))
	defer nofork.Hold()()
	p, err := unix.MmapPtr(fd, 0, hint, uintptr(n), unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", n, err)
	}
	b := unsafe.Slice((*byte)(p), n)
	_ = unix.Madvise(b, unix.MADV_DONTFORK) // the memory works without it
	return b, nil
}

// Unmap frees what Map, NewShared or MapShared returned.
func Unmap(b []byte) {
	_ = unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(b)), uintptr(len(b))) // fails only for an empty slice
}

// NewShared returns n zeroed bytes, and a file through which another process can map them.
func NewShared(n uint64) ([]byte, *os.File, error) {
	defer nofork.Hold()()
	fd, err := unix.MemfdCreate("ferry", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), "ferry-shared")
	var b []byte
	if err = f.Truncate(int64(n)); err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		nofork.Mark(fd)
		b, err = MapShared(f, n)
	}
	if err != nil {
		return nil, nil, errors.Join(err, f.Close())
	}
	return b, f, nil
}

// Populate faults in a mapping at once, which costs a fraction of doing so page by page during a copy.
func Populate(b []byte) {
	_ = unix.Madvise(b, unix.MADV_POPULATE_READ) // before Linux 5.14, the first copy does it
}

// MapShared maps the first n bytes of a file from NewShared. It refuses a file
// that is too short or could shrink, since touching it would then raise SIGBUS.
func MapShared(f *os.File, n uint64) ([]byte, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	seals, err := unix.FcntlInt(f.Fd(), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || uint64(info.Size()) < n {
		return nil, fmt.Errorf("the file is not sealed shared memory of %d bytes", n)
	}
	return mmap(int(f.Fd()), n, unix.MAP_SHARED)
}

// Total is the size of the host's memory.
func Total() uint64 {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // fails only for a bad pointer
	return info.Totalram * uint64(info.Unit)
}

// CheckReadable fails unless the n bytes at addr are mapped in this process and
// the first can be read. CUDA reserves the addresses of device memory unreadably.
func CheckReadable(addr, n uint64) error {
	offset := addr % uint64(os.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MSYNC, uintptr(addr-offset), uintptr(n+offset), unix.MS_ASYNC); errno == unix.ENOMEM {
		return errors.New("it is not mapped in this process")
	}
	// The kernel reads the mask before it rejects the call. A fault of our own
	// would go to whichever signal handler the application installed last.
	if _, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, ^uintptr(0), uintptr(addr&^7), 0, 8, 0, 0); errno == unix.EFAULT {
		return errors.New("the host cannot read it; if it is GPU memory, register it as VRAM")
	}
	return nil
}
