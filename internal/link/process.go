package link

import (
	"context"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// process is the peer's, on one host. Its socket alone does not tell when it is
// gone: a child that it cloned keeps the socket open, and a killed process may
// close the socket before the driver has stopped its GPU work.
type process struct {
	pidfd  *os.File
	exited chan struct{}
}

// ownProcess returns a pidfd for this process, or nil where the kernel has none.
// Sending it works across PID namespaces.
func ownProcess() *os.File {
	fd, err := unix.PidfdOpen(os.Getpid(), unix.PIDFD_NONBLOCK)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), "pidfd")
}

func (l *Link) watchProcess(pidfd *os.File) {
	exited := make(chan struct{})
	l.process = process{pidfd, exited}
	l.running.Go(func() {
		if nofork.AwaitReadable(pidfd) != nil {
			return
		}
		close(exited)
		// The reader takes what the peer had sent, and then meets the end.
		_ = l.in.Conn.(*net.UnixConn).CloseRead()
	})
}

// await waits for a process that has hung up to be gone. One that called exec never is.
func (p *process) await(ctx context.Context) {
	if p.pidfd == nil {
		return
	}
	select {
	case <-p.exited:
	case <-ctx.Done():
	case <-time.After(2 * time.Second):
	}
}
