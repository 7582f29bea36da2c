package nofork

import (
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Dial connects a marked stream socket, without TCP keep-alives.
func Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	dialer := net.Dialer{KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) error { return raw.Control(renew) }}
	return dialer.DialContext(ctx, network, addr)
}

// renew replaces a socket that is about to connect. Package net made it outside
// a hold, so a child may have a copy already.
func renew(socket uintptr) {
	defer Hold()()
	fd := int(socket)
	domain, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DOMAIN) // it is an open socket
	// With no descriptor to spare, the old socket has to do.
	if fresh, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err == nil {
		_ = unix.Dup3(fresh, fd, unix.O_CLOEXEC)
		_ = unix.Close(fresh)
	}
	Mark(fd)
}

// socketListener is a TCP or Unix listener of package net.
type socketListener interface {
	net.Listener
	syscall.Conn
	File() (*os.File, error)
	SetDeadline(time.Time) error
}

type listener struct {
	socketListener
	// pending is a copy of the socket, on which to wait outside a hold. Package
	// net offers no way to wait on a listener without accepting.
	pending *os.File
	closed  atomic.Bool
}

// Listen binds a "tcp" or "unix" address. The listener is marked, and so is all
// that it accepts, without TCP keep-alives. Only one goroutine may call Accept.
func Listen(network, addr string) (net.Listener, error) {
	if network == "tcp" { // a look-up may block
		at, err := net.ResolveTCPAddr(network, addr)
		if err != nil {
			return nil, &net.OpError{Op: "listen", Net: network, Err: err}
		}
		addr = at.String()
	}
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	defer Hold()()
	bound, err := config.Listen(context.Background(), network, addr)
	if err != nil {
		return nil, err
	}
	l := &listener{socketListener: bound.(socketListener)}
	if l.pending, err = l.File(); err != nil {
		return nil, errors.Join(err, bound.Close())
	}
	MarkConn(l)
	MarkConn(l.pending)
	return l, nil
}

func (l *listener) Accept() (c net.Conn, err error) {
	for {
		if err = AwaitReadable(l.pending); err == nil {
			c, err = l.acceptPending()
		}
		if err != nil && l.closed.Load() {
			return nil, net.ErrClosed
		} else if !errors.Is(err, os.ErrDeadlineExceeded) {
			return c, err
		}
	}
}

func (l *listener) acceptPending() (net.Conn, error) {
	defer Hold()()
	// The deadline ends the hold if the connection has gone meanwhile.
	if err := l.SetDeadline(time.Now().Add(10 * time.Millisecond)); err != nil {
		return nil, err
	}
	c, err := l.socketListener.Accept()
	if err == nil {
		MarkConn(c.(syscall.Conn))
	}
	return c, err
}

// Close stops the listening even if a child has a copy, as one does until its
// fork handler has run, or for good if it came from a bare clone.
func (l *listener) Close() error {
	l.closed.Store(true)
	control(l, func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RDWR) }) // closing follows in any case
	return errors.Join(l.pending.Close(), l.socketListener.Close())
}

// AwaitReadable waits until a non-blocking file is readable, and fails if it is closed first.
func AwaitReadable(f *os.File) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Read(func(fd uintptr) bool {
		for {
			n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if err != unix.EINTR {
				return n > 0
			}
		}
	})
}
