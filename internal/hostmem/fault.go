package hostmem

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/spin"
)

// Guard runs f, and turns a fault on a bad address into an error, if GuardWorks.
func Guard(f func()) (err error) {
	defer func(was bool) {
		debug.SetPanicOnFault(was)
		switch r := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = fmt.Errorf("%w at address %#x", ErrFault, r.Addr())
		default:
			panic(r)
		}
	}(debug.SetPanicOnFault(true))
	f()
	return nil
}

// The two system calls of GuardWorks cost more than a short copy, so a run of
// copies shares an answer. A handler installed while a chunk is being copied
// goes unseen too, and yesLasts is far shorter than that. A stale no is safe.
const yesLasts, noLasts = 2 * time.Microsecond, time.Millisecond

// When each answer expires, by spin.Now.
var yesUntil, noUntil atomic.Int64

// GuardWorks reports whether a fault would reach Go's runtime. The application
// may install its own handlers at any time, as Python's faulthandler does, so
// the answer is good only for a copy that follows at once.
func GuardWorks() bool {
	switch now := spin.Now(); {
	case int64(now) < yesUntil.Load():
		return true
	case int64(now) < noUntil.Load():
	case goHandles(unix.SIGSEGV) && goHandles(unix.SIGBUS):
		yesUntil.Store(int64(now + yesLasts))
		return true
	default:
		noUntil.Store(int64(now + noLasts))
	}
	return false
}

// goHandler is the address of the runtime's handler, once it has been seen.
var goHandler atomic.Uintptr

func goHandles(signal unix.Signal) bool {
	const needed = 0x4 | 0x8000000 // SA_SIGINFO and SA_ONSTACK, which a handler put back with signal() has lost
	var action struct {
		handler, flags, restorer uintptr
		mask                     uint64
	}
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), 0, uintptr(unsafe.Pointer(&action)), 8, 0, 0)
	if errno != 0 || action.flags&needed != needed {
		return false
	}
	if known := goHandler.Load(); known != 0 {
		return action.handler == known
	}
	// Remembering the handler at start-up would not do: in a library, the runtime starts alongside the application.
	if name := runtime.FuncForPC(action.handler).Name(); name != "runtime.cgoSigtramp" && name != "runtime.sigtramp" {
		return false
	}
	goHandler.Store(action.handler)
	return true
}
