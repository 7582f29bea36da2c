package tests

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/internal/testenv/cluster"
)

// usage is what a process holds.
type usage struct {
	Files, Goroutines, Threads, Mappings, SharedMappings int
	Heap                                                 uint64
}

var cpuTime = cluster.Define("CPU time", func(*cluster.Host, none) (time.Duration, error) {
	var r syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &r)
	return time.Duration(r.Utime.Nano() + r.Stime.Nano()), err
})

var measure = cluster.Define("measure", func(*cluster.Host, none) (usage, error) {
	runtime.GC()
	debug.FreeOSMemory()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	files, err1 := os.ReadDir("/proc/self/fd")
	threads, err2 := os.ReadDir("/proc/self/task")
	maps, err3 := os.ReadFile("/proc/self/maps")
	return usage{
		Files: len(files), Goroutines: runtime.NumGoroutine(), Threads: len(threads), Heap: stats.HeapAlloc + stats.StackInuse,
		Mappings: bytes.Count(maps, []byte("\n")), SharedMappings: strings.Count(string(maps), "memfd:ferry"),
	}, errors.Join(err1, err2, err3)
})
