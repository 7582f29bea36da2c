package link

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// Conn is an authenticated connection: a control link, a data lane, or a
// connection that is yet to become one. It is a net.Conn, with any encryption applied.
type Conn struct {
	net.Conn // the socket
	Peer     ID
	// Local means that both ends are on one host, so a connection that ends without a goodbye shows a death.
	Local bool

	tls   *tls.Conn // nil when not encrypted
	under transport
	last  traffic // as Advanced last saw it
}

// Adopt wraps a socket that needs no handshake, such as one that came over a control link.
func Adopt(sock net.Conn) *Conn {
	_, local := sock.(*net.UnixConn)
	return &Conn{Conn: sock, Local: local, under: transport{Conn: sock, r: &recordReader{r: sock}, w: sock}}
}

func (c *Conn) stream() io.ReadWriter {
	if c.tls != nil {
		return c.tls
	}
	return c.Conn
}

func (c *Conn) Read(p []byte) (int, error)  { return c.stream().Read(p) }
func (c *Conn) Write(p []byte) (int, error) { return c.stream().Write(p) }

// transport is what TLS runs on. Its two directions can be replaced.
type transport struct {
	net.Conn
	r io.Reader
	w io.Writer
}

func (t *transport) Read(p []byte) (int, error)  { return t.r.Read(p) }
func (t *transport) Write(p []byte) (int, error) { return t.w.Write(p) }

// recordReader never reads past the end of a TLS record, so that plain bytes
// can follow the last one.
type recordReader struct {
	r      io.Reader
	header []byte // not yet handed over
	left   int
}

func (r *recordReader) Read(p []byte) (int, error) {
	if len(r.header) == 0 && r.left == 0 {
		header := make([]byte, 5)
		if _, err := io.ReadFull(r.r, header); err != nil {
			return 0, err
		}
		r.header, r.left = header, int(binary.BigEndian.Uint16(header[3:]))
	}
	if len(r.header) > 0 {
		n := copy(p, r.header)
		r.header = r.header[n:]
		return n, nil
	}
	n, err := r.r.Read(p[:min(len(p), r.left)])
	r.left -= n
	return n, err
}

// During runs the blocking step f. If it fails, or ctx ends first, the socket is closed.
func (c *Conn) During(ctx context.Context, f func() error) error {
	stop := context.AfterFunc(ctx, c.Drop)
	err := f()
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		c.Drop()
	}
	return err
}

// Close closes the socket. The peer sees the end even if a child process has a copy.
func (c *Conn) Close() error {
	if sock, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		_ = sock.CloseWrite() // it fails if the connection has ended already
	}
	return c.Conn.Close()
}

// Drop closes the socket, which ends any read or write on it.
func (c *Conn) Drop() {
	_ = c.Close() // often closed already
}

// Send writes one message behind its length, on a connection that is not yet a link or a lane.
func (c *Conn) Send(body []byte) error {
	_, err := c.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...))
	return err
}

// Receive reads what Send wrote, if it has at most limit bytes.
func (c *Conn) Receive(limit uint32) ([]byte, error) {
	var n uint32
	if err := binary.Read(c, binary.LittleEndian, &n); err != nil {
		return nil, err
	} else if n > limit {
		return nil, fmt.Errorf("a handshake message of %d bytes", n)
	}
	return readBody(c, nil, int(n))
}

// readBody reads n bytes into buf, or into memory that grows as they arrive:
// n is only the peer's claim.
func readBody(r io.Reader, buf []byte, n int) ([]byte, error) {
	if n <= cap(buf) {
		_, err := io.ReadFull(r, buf[:n])
		return buf[:n], err
	}
	var body bytes.Buffer
	_, err := io.CopyN(&body, r, int64(n))
	return body.Bytes(), err
}

// DropTLS ends encryption. Both sides call it after the same handshake message.
func (c *Conn) DropTLS() { c.tls = nil }

// Encrypted reports whether the connection still runs TLS.
func (c *Conn) Encrypted() bool { return c.tls != nil }

// Layer puts r and w, which must read and write the socket, beneath any encryption,
// and returns the ends to use from now on.
func (c *Conn) Layer(r io.Reader, w io.Writer) (io.Reader, io.Writer) {
	if c.tls == nil {
		return r, w
	}
	c.under.r, c.under.w = r, w
	return c.tls, c.tls
}

// raw gives system-call access to the socket. It is nil for a connection that is not one.
func (c *Conn) raw() (raw syscall.RawConn) {
	if sock, ok := c.Conn.(syscall.Conn); ok {
		raw, _ = sock.SyscallConn() // fails only for a nil connection
	}
	return raw
}

// Credentials returns the user and the process at the far end of a Unix socket,
// as this process's namespaces number them. A PID of 0 is not visible from here.
func (c *Conn) Credentials() (cred *unix.Ucred, err error) {
	if _, ok := c.Conn.(*net.UnixConn); !ok {
		return nil, errors.New("not a Unix socket")
	}
	if cerr := c.raw().Control(func(fd uintptr) {
		cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); cerr != nil {
		return nil, cerr
	}
	return cred, err
}

// Pair makes a connected pair of Unix sockets: one to use, and one to send to a peer.
func Pair() (*Conn, *os.File, error) {
	defer nofork.Hold()()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	near, far := nofork.NewFile(fds[0], "lane"), nofork.NewFile(fds[1], "lane")
	defer CloseFiles(near)
	c, err := FileConn(near)
	if err != nil {
		return nil, nil, errors.Join(err, far.Close())
	}
	return c, far, nil
}

// FileConn opens the far end of a Pair. The caller still closes f.
func FileConn(f *os.File) (*Conn, error) {
	defer nofork.Hold()()
	sock, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	nofork.MarkConn(sock.(syscall.Conn))
	return Adopt(sock), nil
}

// Dup returns a copy of f to send.
func Dup(f *os.File) (*os.File, error) {
	defer nofork.Hold()()
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	return nofork.NewFile(fd, f.Name()), nil
}

// CloseFiles closes descriptors that were only passed along, skipping nil ones.
func CloseFiles(files ...*os.File) {
	for _, f := range files {
		_ = f.Close() // nothing was written through them
	}
}
