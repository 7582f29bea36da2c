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
	// block, and skips kinds that it does not know. An error takes the link down.
	Message(f Frame) error
	// Serve answers a call, in a goroutine of its own, with a body and files.
	Serve(f Frame) (reply Frame)
	// Tick is called with each heartbeat. It reports whether bytes have moved
	// between the two agents by another way, which shows the peer to be alive.
	Tick(interval time.Duration) (moved bool)
}

// Clock is time.AfterFunc, or a stand-in that lets a simulation suspend an agent.
type Clock func(time.Duration, func()) *time.Timer

// Link is the control link between two agents.
//
// It ends in three steps. It goes down, which Context reports. The owner then
// stops touching the peer's memory and calls Finish, which tells the peer so.
// Finish returns once the peer has said the same, or can touch nothing any more.
type Link struct {
	in, out *Conn // the same, except on a link to oneself
	local   bool
	unix    *net.UnixConn // nil unless the link can carry files
	handler Handler

	ctx  context.Context
	fail context.CancelCauseFunc

	sendMu sync.Mutex
	w      io.Writer
	outlet *outlet // nil for a connection whose writes never block
	buf    [256]byte

	frames  *frameReader
	socket  *Reader
	calls   calls
	heard   atomic.Bool
	process process
	readEnd chan struct{} // closed when nothing more will be read
	// These are the reader's, and can be read after readEnd.
	started bool // a frame has come, so the peer took the connection for its link
	bye     bool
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
		out.Drop()
		return nil, err
	}
	return newLink(in, out), nil
}

func newLink(in, out *Conn) *Link {
	l := &Link{in: in, out: out, local: in.Local, w: out, readEnd: make(chan struct{})}
	if l.unix, _ = in.Conn.(*net.UnixConn); l.unix != nil {
		in.DropTLS()
	}
	l.frames = &frameReader{r: heardReader{in, &l.heard}, files: new([]*os.File)}
	l.socket = NewReader(in)
	if raw := out.raw(); raw != nil {
		var r io.Reader = l.socket
		if l.unix != nil {
			r = bufio.NewReader(newFileReader(in.raw(), l.frames.files))
		}
		l.outlet = newOutlet(raw)
		l.frames.r, l.w = in.Layer(heardReader{r, &l.heard}, l.outlet)
	}
	l.ctx, l.fail = context.WithCancelCause(context.Background())
	return l
}

// Conn is the connection that the link reads.
func (l *Link) Conn() *Conn { return l.in }

// Local reports whether both ends are on one host.
func (l *Link) Local() bool { return l.local }

// CarriesFiles reports whether frames can have Files.
func (l *Link) CarriesFiles() bool { return l.unix != nil }

// Context ends, with the cause, when the link goes down.
func (l *Link) Context() context.Context { return l.ctx }

// Fail takes the link down.
func (l *Link) Fail(cause error) { l.fail(cause) }

// Discard frees a link that has not been started.
func (l *Link) Discard() {
	l.fail(ErrDropped)
	l.in.Drop()
	l.out.Drop()
}

// Start begins reading. The link goes down if the peer is silent for timeout.
// The peer's own timeout decides, with ours, how often we beat.
func (l *Link) Start(h Handler, timeout, peerTimeout time.Duration, clock Clock) {
	l.handler = h
	if l.unix != nil {
		if f := ownProcess(); f != nil {
			l.Send(Frame{Kind: kindProcess, Files: []*os.File{f}})
		}
	}
	l.running.Go(l.read)
	l.running.Go(func() { l.beat(timeout, max(min(timeout, peerTimeout)/5, time.Millisecond), clock) })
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
	if l.outlet != nil {
		l.outlet.flush()
	}
}

// beat counts ticks rather than time, so that an agent which was itself
// suspended does not blame its peers when it wakes.
func (l *Link) beat(timeout, interval time.Duration, clock Clock) {
	due := make(chan struct{}, 1)
	timer := clock(interval, func() { due <- struct{}{} })
	defer timer.Stop()
	for silent := interval; ; timer.Reset(interval) {
		select {
		case <-l.ctx.Done():
			return
		case <-due:
		}
		moved, advanced := l.handler.Tick(interval), l.in.Advanced(false)
		if silent += interval; l.heard.Swap(false) || moved || advanced {
			silent = interval
		}
		if silent >= timeout {
			l.fail(fmt.Errorf("%w for %v", ErrSilent, timeout))
			return
		}
		l.Send(Frame{Kind: kindBeat})
	}
}

// heardReader notes every byte, since on a slow network one frame can outlast the timeout.
type heardReader struct {
	io.Reader
	heard *atomic.Bool
}

func (r heardReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if n > 0 && !r.heard.Load() {
		r.heard.Store(true)
	}
	return n, err
}

func (l *Link) read() {
	frames, socket := l.frames, l.socket
	defer close(l.readEnd)
	defer func() { CloseFiles(*frames.files...) }()
	for {
		f, err := frames.next()
		if err != nil {
			l.fail(l.explain(err))
			if l.local && !hungUp(err) {
				// The peer is alive and may be copying. It hangs up once it has seen our goodbye.
				_, _ = io.Copy(io.Discard, l.in.Conn)
			}
			return
		}
		l.started = true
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
	case l.local && l.started: // a live agent says goodbye first
		return ErrExited
	}
	return errors.New("its connection was closed or reset")
}

func (l *Link) dispatch(f Frame) error {
	switch {
	case f.Kind == kindProcess && len(f.Files) == 1 && l.process.pidfd == nil:
		l.watchProcess(f.Files[0])
	case f.Kind == kindBeat || f.Kind == kindProcess || l.ctx.Err() != nil:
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
		for i := 0; i < 100 && l.outlet != nil && !l.outlet.idle() && ctx.Err() == nil; i++ {
			time.Sleep(10 * time.Millisecond)
		}
	case <-ctx.Done():
	}
	l.in.Drop()
	l.out.Drop()
	<-l.readEnd
	CloseFiles(l.process.pidfd)
	l.running.Wait()
	return released || !l.local
}
