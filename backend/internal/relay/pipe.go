package relay

import (
	"bufio"
	"io"
	"sync"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
)

// Pipe is a lane's socket. One goroutine reads it, and one at a time writes.
type Pipe struct {
	io.Reader
	w     io.Writer
	out   lockedWriter
	watch backend.Watch

	socket *link.Reader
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
	p := &Pipe{socket: link.NewReader(conn)}
	p.socket.Spin, p.socket.Bulk = shape.Spin, shape.Chunk > expressChunk
	size := 20 << 10
	if conn.Encrypted() && p.socket.Bulk {
		size = 132 << 10 // TLS would otherwise make a system call for every 16 KiB record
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
	n, err := r.socket.Read(b)
	if n > 0 {
		if r.watch.Progress(); r.trickling != nil {
			r.trickling.trickled()
		}
	}
	return n, err
}
