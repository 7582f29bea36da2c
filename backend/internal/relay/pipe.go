package relay

import (
	"bufio"
	"errors"
	"io"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/spin"
)

// Pipe is a lane's socket. One goroutine reads it, and one at a time writes.
type Pipe struct {
	io.Reader
	conn  *link.Conn
	w     io.Writer
	out   lockedWriter
	watch backend.Watch

	raw     syscall.RawConn
	spinFor time.Duration
	// The state of the read in progress, so that reading allocates nothing.
	dst     []byte
	n       int
	err     error
	spun    bool
	attempt func(fd uintptr) bool
	// trickling, if set, is called after each read from the socket.
	trickling interface{ trickled() }
}

// lockedWriter has a lock because TLS may write an alert from the reading goroutine.
type lockedWriter struct {
	mu sync.Mutex
	w  *bufio.Writer
}

func (l *lockedWriter) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.w.Write(b)
}

func newPipe(conn *link.Conn, shape Shape) *Pipe {
	p := &Pipe{conn: conn, raw: conn.Raw(), spinFor: shape.Spin}
	p.attempt = p.tryRead
	size := 20 << 10
	if conn.Encrypted() && shape.Chunk > ExpressChunk {
		size = int(knob("TLSBUF", 132<<10)) // TLS would otherwise make a system call for every 16 KiB record
	}
	p.out.w = bufio.NewWriterSize(conn.Sock, size)
	p.Reader, p.w = conn.Layer(bufio.NewReaderSize(socketReader{p}, size), &p.out)
	return p
}

// Send writes head and payload, and flushes them.
func (p *Pipe) Send(head, payload []byte) error {
	if _, err := p.w.Write(head); err != nil {
		return err
	}
	if len(payload) > 0 {
		if _, err := p.w.Write(payload); err != nil {
			return err
		}
	}
	p.out.mu.Lock()
	defer p.out.mu.Unlock()
	return p.out.w.Flush()
}

type socketReader struct{ *Pipe }

func (r socketReader) Read(b []byte) (int, error) {
	p := r.Pipe
	p.dst, p.spun = b, p.spinFor == 0
	if err := p.raw.Read(p.attempt); err != nil {
		return 0, err
	}
	if p.err != nil {
		return 0, p.err
	} else if p.n == 0 {
		return 0, io.EOF
	}
	p.watch.Progress()
	if p.trickling != nil {
		p.trickling.trickled()
	}
	return p.n, nil
}

func (p *Pipe) tryRead(fd uintptr) bool {
	read := func() bool {
		p.n, p.err = unix.Read(int(fd), p.dst)
		return !errors.Is(p.err, unix.EAGAIN)
	}
	if read() {
		return true
	} else if p.spun {
		return false
	}
	p.spun = true
	runtime.Gosched() // a goroutine that we have just woken would be stuck behind the spin
	return spin.Until(p.spinFor, read)
}
