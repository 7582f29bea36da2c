package relay

import (
	"bufio"
	"io"
	"net"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/sched"
)

// Pipe is a lane's socket. One goroutine reads it, and one at a time writes.
type Pipe struct {
	io.Reader
	w     io.Writer
	out   lockedWriter
	conn  *link.Conn
	stall sched.Stall

	socket *link.Reader
	// trickling, if set, is called after each read from the socket.
	trickling func()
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

// newPipe takes a lane's connection, as the agent made it.
func newPipe(lane net.Conn, shape Shape) *Pipe {
	conn := lane.(*link.Conn)
	p := &Pipe{conn: conn, socket: link.NewReader(conn)}
	p.socket.Spin, p.socket.Bulk = shape.Spin, shape.Chunk > expressChunk
	size := 20 << 10
	if conn.Encrypted() && p.socket.Bulk {
		size = 132 << 10 // TLS would otherwise make a system call for every 16 KiB record
	}
	p.out.w = bufio.NewWriterSize(conn.Conn, size)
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

// tick is sched.Stall's Tick. For a busy lane it also asks the kernel, which sees
// a slow connection advance long before a blocked read or write returns.
func (p *Pipe) tick(beat backend.Heartbeat, busy bool) (quiet time.Duration, moved bool) {
	if busy && p.conn.Advanced(true) {
		p.stall.Progress()
	}
	return p.stall.Tick(beat)
}

type socketReader struct{ *Pipe }

func (r socketReader) Read(b []byte) (int, error) {
	n, err := r.socket.Read(b)
	if n > 0 {
		if r.stall.Progress(); r.trickling != nil {
			r.trickling()
		}
	}
	return n, err
}
