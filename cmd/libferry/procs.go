package main

import "C"

import (
	"os"
	"runtime"
)

// spareProcs is how many of the host's threads can be between calls without holding up the engine.
const spareProcs = 8

// A thread that returns to C keeps its Go processor until the runtime notices, up to
// 10 ms later. With only one a core, a few such threads would leave none for the copies.
func init() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + spareProcs)
	}
}
