package link

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A peer that keeps to the protocol never has this much waiting for it.
const (
	maxQueuedBytes = 64 << 20
	maxQueuedFiles = 8192
)

var errNotReading = errors.New("the peer is not reading its control link")

// outlet writes to a socket without ever blocking its caller. What the kernel
// does not take at once is queued, and a goroutine sends it later.
type outlet struct {
	raw syscall.RawConn

	mu       sync.Mutex
	queue    []parcel
	spare    []byte
	bytes    int
	files    int
	draining bool // a goroutine is waiting for room in the socket
	broken   bool
	sendNow  func(fd uintptr) // bound once, to save an allocation per message
}

// parcel is bytes, and the files that travel with the first of them.
type parcel struct {
	data  []byte
	sent  int
	files []*os.File
}

func newOutlet(raw syscall.RawConn) *outlet {
	o := &outlet{raw: raw}
	o.sendNow = func(fd uintptr) { o.send(fd) }
	return o
}

// attach makes files, which the outlet will close, travel with the next Write.
func (o *outlet) attach(files []*os.File) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue = append(o.queue, parcel{files: files})
	o.files += len(files)
}

func (o *outlet) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.queue) == 0 || o.queue[len(o.queue)-1].sent > 0 {
		o.queue, o.spare = append(o.queue, parcel{data: o.spare}), nil
	}
	last := &o.queue[len(o.queue)-1]
	last.data = append(last.data, p...)
	if o.bytes += len(p); o.bytes > maxQueuedBytes || o.files > maxQueuedFiles {
		o.discard()
		return 0, errNotReading
	}
	return len(p), nil
}

// flush starts sending what has been written.
func (o *outlet) flush() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.draining {
		return
	}
	if o.broken || o.raw.Control(o.sendNow) != nil {
		o.discard()
	}
	if o.draining = len(o.queue) > 0; o.draining {
		go o.drain()
	}
}

func (o *outlet) drain() {
	err := o.raw.Write(func(fd uintptr) bool {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.send(fd)
		o.draining = len(o.queue) > 0
		return !o.draining
	})
	if err != nil {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.discard()
		o.draining = false
	}
}

// send writes until the queue is empty or the socket is full.
func (o *outlet) send(fd uintptr) {
	for len(o.queue) > 0 {
		p := &o.queue[0]
		n, err := unix.SendmsgN(int(fd), p.data[p.sent:], rights(p.files), nil, unix.MSG_NOSIGNAL)
		runtime.KeepAlive(p.files)
		if errors.Is(err, unix.EAGAIN) {
			return
		} else if err != nil {
			// The reader meets the same fault, once it has read all that the peer sent.
			o.discard()
			_ = unix.Shutdown(int(fd), unix.SHUT_RD)
			return
		}
		CloseFiles(p.files...)
		o.bytes, o.files = o.bytes-n, o.files-len(p.files)
		if p.sent, p.files = p.sent+n, nil; p.sent < len(p.data) {
			continue
		}
		if cap(p.data) <= 4096 {
			o.spare = p.data[:0]
		}
		*p = parcel{}
		if len(o.queue) == 1 {
			o.queue = o.queue[:0]
		} else {
			o.queue = o.queue[1:]
		}
	}
}

func (o *outlet) idle() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.queue) == 0
}

func (o *outlet) discard() {
	for _, p := range o.queue {
		CloseFiles(p.files...)
	}
	o.queue, o.bytes, o.files, o.broken = nil, 0, 0, true
}

func rights(files []*os.File) []byte {
	if len(files) == 0 {
		return nil
	}
	fds := make([]int, len(files))
	for i, f := range files {
		fds[i] = int(f.Fd())
	}
	return unix.UnixRights(fds...)
}
