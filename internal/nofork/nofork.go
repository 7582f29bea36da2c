// Package nofork keeps ferry's descriptors out of a child that the application
// forks without exec. Such a child never runs Go, so its copies would hold
// ports, connections and shared memory for as long as it lives.
//
// A descriptor is made and given to Mark within one Hold. A fork handler then
// closes it in every child. It needs no unmarking: the handler leaves alone a
// number that has since passed to another file.
package nofork

import (
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Hold waits for a fork in progress, and delays any other until release is
// called. Nothing may block in between. Holds may nest.
func Hold() (release func()) {
	atomic.AddInt32(holds, 1)
	for atomic.LoadInt32(forks) != 0 {
		time.Sleep(100 * time.Microsecond)
	}
	return unhold
}

func unhold() { atomic.AddInt32(holds, -1) }

// Mark has children close fd if it is a socket, sealed shared memory or a
// device, as a GPU's exported memory is. Others hold nothing of ferry's, and
// their inodes may be those of the application's own files.
func Mark(fd int) {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil {
		return
	}
	if kind := stat.Mode & unix.S_IFMT; kind != unix.S_IFSOCK && kind != unix.S_IFCHR {
		if seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
			return
		}
	}
	mark(fd, stat.Dev, stat.Ino)
}

// NewFile is Mark and os.NewFile.
func NewFile(fd int, name string) *os.File {
	Mark(fd)
	return os.NewFile(uintptr(fd), name)
}

// MarkConn is Mark for a socket of package net, or a file.
func MarkConn(c syscall.Conn) { control(c, Mark) }

// control runs f on the descriptor of c, unless c is closed.
func control(c syscall.Conn, f func(fd int)) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { f(int(fd)) })
	}
}
