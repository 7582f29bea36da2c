package nofork

// #include "shim.h"
import "C"

import (
	"sync"
	"unsafe"
)

// The fork handlers share these two counts.
var (
	holds = (*int32)(unsafe.Pointer(&C.ferry_fork_holds))
	forks = (*int32)(unsafe.Pointer(&C.ferry_forks))
)

var marking sync.Mutex

func init() { C.ferry_watch_forks() }

func mark(fd int, dev, ino uint64) {
	marking.Lock()
	defer marking.Unlock()
	C.ferry_close_on_fork(C.int(fd), C.uint64_t(dev), C.uint64_t(ino))
}
