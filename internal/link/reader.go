package link

import (
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/spin"
)

// Reader reads a socket, and can poll it for a while before it parks.
type Reader struct {
	// Spin is how long Read polls.
	Spin time.Duration
	// Bulk means that the caller works long on what it reads, rather than answer at once.
	Bulk bool

	raw     syscall.RawConn
	tcp     bool
	muted   bool
	lookout spin.Lookout
	// The state of the read in progress, so that reading allocates nothing.
	dst     []byte
	n       int
	err     error
	spun    bool
	parked  bool
	attempt func(fd uintptr) bool
}

// NewReader reads c's socket, beneath any encryption.
func NewReader(c *Conn) *Reader {
	r := &Reader{raw: c.raw()}
	_, r.tcp = c.Conn.(*net.TCPConn)
	r.attempt = r.try
	return r
}

func (r *Reader) Read(b []byte) (int, error) {
	r.dst, r.spun, r.parked = b, r.Spin == 0, false
	err := r.raw.Read(r.attempt)
	if r.parked {
		r.lookout.Woken()
	}
	if r.Bulk {
		r.lookout.Relieve(0)
	} else {
		r.lookout.Relieve(spin.Patience)
	}
	switch {
	case err != nil:
		return 0, err
	case r.err != nil:
		return 0, r.err
	case r.n == 0:
		return 0, io.EOF
	}
	return r.n, nil
}

func (r *Reader) try(fd uintptr) bool {
	read := func() bool {
		r.n, r.err = unix.Read(int(fd), r.dst)
		return !errors.Is(r.err, unix.EAGAIN)
	}
	if read() {
		return true
	}
	if !r.spun {
		r.spun = true
		if spin.Until(r.Spin, read) {
			r.mute(fd, true)
			return true
		}
	}
	r.mute(fd, false)
	r.parked = true
	return false
}

// mute raises the socket's low-water mark while polling pays. Otherwise each
// packet makes its sender wake the runtime's network poller for nothing, which
// costs as much as the packet. Lowering the mark reports any data that is waiting.
func (r *Reader) mute(fd uintptr, on bool) {
	if !r.tcp || r.muted == on {
		return
	}
	mark := 1
	if r.muted = on; on {
		mark = 32 << 10
	}
	_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, mark) // cannot fail on an open socket
}
