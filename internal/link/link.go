package link

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/spin"
)

// Why a link goes down.
var (
	ErrSilent   = errors.New("it has stopped answering")
	ErrExited   = errors.New("its process has exited")
	ErrLeft     = errors.New("it has closed its agent")
	ErrDropped  = errors.New("it has dropped the connection")
	ErrProtocol = errors.New("it broke the protocol")
)

// Handler is what a link reports to.
type Handler interface {
	// Message takes frames of FirstUserKind and above, in order. It must not
	// block. An error takes the link down.
	Message(f Frame) error
	// Serve answers a call, in a goroutine of its own, with a body and files.
	Serve(f Frame) (reply Frame)
	// Tick is called with each heartbeat.
	Tick(interval time.Duration)
}

// Link is the control link between two agents.
//
// It ends in three steps. It goes down, which Context reports. The owner then
// stops touching the peer's memory and calls Finish, which tells the peer so.
// Finish returns once the peer has said the same, or can touch nothing any more.
type Link struct {
	in, out *Conn // the same, except on a link to oneself
	local   bool
	handler Handler

	ctx  context.Context
	fail context.CancelCauseFunc

	sendMu sync.Mutex
	w      io.Writer
	outlet *outlet
	buf    [256]byte

	calls   calls
	heard   atomic.Bool
	process process
	readEnd chan struct{} // closed when nothing more will be read
	bye     bool          // the peer sent kindBye; read after readEnd
	running sync.WaitGroup
}

// New makes a link of a connection. One over a Unix socket runs without TLS, so that it can carry files.
func New(c *Conn) *Link { return newLink(c, c) }

// Loopback makes a link on which an agent is its own peer.
func Loopback() (*Link, error) {
	out, f, err := Pair()
	if err != nil {
		return nil, err
	}
	defer CloseFiles(f)
	in, err := FileConn(f)
	if err != nil {
		out.Close()
		return nil, err
	}
	return newLink(in, out), nil
}

func newLink(in, out *Conn) *Link {
	l := &Link{in: in, out: out, outlet: newOutlet(out.Raw()), readEnd: make(chan struct{})}
	if _, l.local = in.Sock.(*net.UnixConn); l.local {
		in.DropTLS()
	}
	l.ctx, l.fail = context.WithCancelCause(context.Background())
	return l
}

// Conn is the connection that the link reads.
func (l *Link) Conn() *Conn { return l.in }

// Local reports whether the link is a Unix socket.
func (l *Link) Local() bool { return l.local }

// Context ends, with the cause, when the link goes down.
func (l *Link) Context() context.Context { return l.ctx }

// Fail takes the link down.
func (l *Link) Fail(cause error) { l.fail(cause) }

// Start begins reading. The link goes down if the peer is silent for timeout.
// The peer's own timeout decides, with ours, how often we beat.
func (l *Link) Start(h Handler, timeout, peerTimeout time.Duration) {
	l.handler = h
	frames := &frameReader{files: new([]*os.File)}
	socket := NewReader(l.in)
	var r io.Reader = socket
	if l.local {
		r = bufio.NewReader(&fileReader{l.in.Sock.(*net.UnixConn), frames.files, make([]byte, unix.CmsgSpace(4*MaxFiles))})
	}
	frames.r, l.w = l.in.Layer(r, l.outlet)
	if f := ownProcess(); l.local && f != nil {
		l.Send(Frame{Kind: kindProcess, Files: []*os.File{f}})
	} else {
		CloseFiles(f)
	}
	l.running.Go(func() { l.read(frames, socket) })
	l.running.Go(func() { l.beat(timeout, max(min(timeout, peerTimeout)/5, time.Millisecond)) })
}

// Send queues a frame and never blocks. A frame may be lost if the link goes down.
func (l *Link) Send(f Frame) {
	l.sendMu.Lock()
	defer l.sendMu.Unlock()
	if len(f.Files) > 0 {
		l.outlet.attach(f.Files)
	}
	// A short frame goes in one write, and so in one TLS record.
	first := f.appendHeader(l.buf[:0])
	n := min(len(f.Body), cap(first)-len(first))
	_, err := l.w.Write(append(first, f.Body[:n]...))
	if err == nil && n < len(f.Body) {
		_, err = l.w.Write(f.Body[n:])
	}
	if err != nil {
		l.fail(err)
	}
	l.outlet.flush()
}

// beat counts ticks rather than time, so that an agent which was itself
// suspended does not blame its peers when it wakes.
func (l *Link) beat(timeout, interval time.Duration) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for silent := interval; ; {
		select {
		case <-l.ctx.Done():
			return
		case <-ticker.C:
		}
		if silent += interval; l.heard.Swap(false) {
			silent = interval
		}
		if silent >= timeout {
			l.fail(fmt.Errorf("%w for %v", ErrSilent, timeout))
			return
		}
		l.Send(Frame{Kind: kindBeat})
		l.handler.Tick(interval)
	}
}

func (l *Link) read(frames *frameReader, socket *Reader) {
	defer close(l.readEnd)
	defer func() { CloseFiles(*frames.files...) }()
	for {
		f, err := frames.next()
		if err != nil {
			l.fail(l.explain(err))
			if l.local && !hungUp(err) {
				// The peer is alive and may be copying. It hangs up once it has seen our goodbye.
				_, _ = io.Copy(io.Discard, l.in.Sock)
			}
			return
		}
		l.heard.Store(true)
		// A message is often answered at once. A heartbeat is not.
		if socket.Spin = 0; f.Kind >= FirstUserKind {
			socket.Spin = spin.Brief
		}
		if f.Kind == kindBye {
			CloseFiles(f.Files...)
			l.bye = true
			l.fail([]error{ErrDropped, ErrLeft}[f.ID&1])
			return
		}
		if err := l.dispatch(f); err != nil {
			l.fail(fmt.Errorf("%w: %w", ErrProtocol, err))
		}
	}
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET)
}

func (l *Link) explain(err error) error {
	switch {
	case !hungUp(err):
		return err
	case l.local: // a live agent says goodbye first
		return ErrExited
	}
	return errors.New("its connection was closed or reset")
}

func (l *Link) dispatch(f Frame) error {
	switch {
	case f.Kind == kindProcess && len(f.Files) == 1 && l.process.pidfd == nil:
		l.watchProcess(f.Files[0])
	case f.Kind == kindBeat || l.ctx.Err() != nil:
		CloseFiles(f.Files...)
	case f.Kind == kindCall:
		return l.serve(f)
	case f.Kind == kindReply:
		return l.calls.answer(f)
	default:
		return l.handler.Message(f)
	}
	return nil
}

// Finish says goodbye on a link that is down, and frees it. Set final if the
// agent is closing. On one host it returns only when the peer can no longer
// touch our memory: it has said goodbye too, or its process is gone. A stopped
// peer makes that wait as long as it likes; if ctx ends first, Finish reports false.
func (l *Link) Finish(ctx context.Context, final bool) (released bool) {
	bye := Frame{Kind: kindBye}
	if final {
		bye.ID = 1
	}
	l.Send(bye)
	if !l.local {
		// Closing with unread data would reset the connection, and lose our last frames.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Second)
		defer cancel()
	}
	select {
	case <-l.readEnd:
		released = true
		if !l.bye {
			l.process.await(ctx)
		}
		for i := 0; i < 100 && !l.outlet.idle() && ctx.Err() == nil; i++ {
			time.Sleep(10 * time.Millisecond)
		}
	case <-ctx.Done():
	}
	l.in.Close()
	l.out.Close()
	<-l.readEnd
	CloseFiles(l.process.pidfd)
	l.running.Wait()
	return released || !l.local
}
