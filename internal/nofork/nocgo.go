//go:build !cgo

package nofork

// Without a C library, nothing forks except to exec.
var holds, forks = new(int32), new(int32)

func mark(int, uint64, uint64) {}
