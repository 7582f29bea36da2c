package link

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// Limits of one frame.
const (
	MaxBody  = 2 << 20
	MaxFiles = 128
)

// Kind says what a frame is.
type Kind uint8

// The link handles the kinds below FirstUserKind itself.
const (
	kindBeat    Kind = iota
	kindProcess      // carries the sender's pidfd
	kindCall
	kindReply
	kindBye // the sender no longer touches the receiver's memory; ID is 1 if it is closing for good
	FirstUserKind
)

// Frame is one message. On the wire it is a 16-byte header (kind, method,
// number of files, a zero, 32-bit length, 64-bit ID; little-endian) and the body.
type Frame struct {
	Kind   Kind
	Method uint8
	ID     uint64
	Body   []byte
	// Files go only over a Unix socket. Whoever is given the frame owns them.
	Files []*os.File
}

const headerSize = 16

func (f *Frame) appendHeader(b []byte) []byte {
	b = append(b, byte(f.Kind), f.Method, byte(len(f.Files)), 0)
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint32(b, uint32(len(f.Body))), f.ID)
}

// frameReader parses frames. A frame's body is valid until the next one is read.
type frameReader struct {
	r     io.Reader
	files *[]*os.File // received so far and not yet claimed by a frame
	buf   [512]byte
}

func (fr *frameReader) next() (Frame, error) {
	h := fr.buf[:headerSize]
	if _, err := io.ReadFull(fr.r, h); err != nil {
		return Frame{}, err
	}
	f := Frame{Kind: Kind(h[0]), Method: h[1], ID: binary.LittleEndian.Uint64(h[8:])}
	files, n := int(h[2]), binary.LittleEndian.Uint32(h[4:])
	if n > MaxBody || files > len(*fr.files) {
		return Frame{}, fmt.Errorf("%w: a frame of %d bytes and %d files", ErrProtocol, n, files)
	}
	var err error
	if f.Body, err = readBody(fr.r, fr.buf[:0], int(n)); err != nil {
		return Frame{}, err
	}
	if files > 0 {
		f.Files, *fr.files = (*fr.files)[:files:files], (*fr.files)[files:]
	}
	return f, nil
}

// fileReader reads a Unix socket, and collects the descriptors that arrive on it.
type fileReader struct {
	raw   syscall.RawConn
	files *[]*os.File
	oob   []byte
	// The state of the read in progress, so that reading needs no closure.
	dst     []byte
	n       int
	err     error
	attempt func(fd uintptr) bool
}

func newFileReader(raw syscall.RawConn, files *[]*os.File) *fileReader {
	r := &fileReader{raw: raw, files: files, oob: make([]byte, unix.CmsgSpace(4*MaxFiles))}
	r.attempt = func(fd uintptr) bool {
		r.n, r.err = r.receive(int(fd))
		return !errors.Is(r.err, unix.EAGAIN)
	}
	return r
}

func (r *fileReader) Read(p []byte) (int, error) {
	r.dst = p
	if err := r.raw.Read(r.attempt); err != nil {
		return 0, err
	}
	return r.n, r.err
}

// receive does not block.
func (r *fileReader) receive(socket int) (int, error) {
	defer nofork.Hold()()
	n, oobn, flags, _, err := unix.Recvmsg(socket, r.dst, r.oob, unix.MSG_CMSG_CLOEXEC|unix.MSG_DONTWAIT)
	if err != nil {
		return 0, err
	}
	msgs, err := unix.ParseSocketControlMessage(r.oob[:oobn])
	for i := range msgs {
		fds, _ := unix.ParseUnixRights(&msgs[i]) // other control messages hold no descriptor
		for _, fd := range fds {
			*r.files = append(*r.files, nofork.NewFile(fd, "peer"))
		}
	}
	switch {
	case flags&unix.MSG_CTRUNC != 0:
		return 0, errors.New("cannot receive a file descriptor: raise this process's open-file limit (ulimit -n)")
	case len(*r.files) > 4*MaxFiles:
		return 0, fmt.Errorf("%w: files that belong to no frame", ErrProtocol)
	case n == 0:
		return 0, io.EOF
	}
	return n, err
}
