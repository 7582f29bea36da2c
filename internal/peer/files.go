package peer

import (
	"context"
	"errors"
	"os"
	"sync"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/xfer"
)

// sharedFiles is what peers on this host may open, by name.
type sharedFiles struct {
	mu     sync.Mutex
	byName map[string]*os.File
}

// ShareFile lets peers on this host open f under a name, until stop is called.
func (t *Table) ShareFile(name string, f *os.File) (stop func()) {
	files := &t.files
	files.mu.Lock()
	defer files.mu.Unlock()
	if files.byName == nil {
		files.byName = map[string]*os.File{}
	}
	files.byName[name] = f
	return func() {
		files.mu.Lock()
		defer files.mu.Unlock()
		if files.byName[name] == f {
			delete(files.byName, name)
		}
	}
}

// OpenFile returns a copy of what the peer has given to ShareFile.
func (s *Session) OpenFile(ctx context.Context, name string) (*os.File, error) {
	if s.notLocal != nil {
		return nil, xfer.Errorf(xfer.ErrNotSupported, "%w", s.notLocal)
	}
	_, reply, err := call(ctx, s, proto.OpenFile, &proto.Name{Name: name})
	switch {
	case proto.HasCode(err, proto.Unsupported):
		return nil, xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	case proto.HasCode(err, proto.Failed):
		return nil, xfer.Errorf(xfer.ErrInvalid, "%w", err)
	case err != nil:
		return nil, err
	case len(reply.Files) != 1:
		link.CloseFiles(reply.Files...)
		return nil, s.broken(errors.New("a reply without its file"))
	}
	return reply.Files[0], nil
}

func (s *Session) serveFile(request *proto.Name, _ []*os.File) (*proto.None, []*os.File, error) {
	files := &s.peer.table.files
	files.mu.Lock()
	defer files.mu.Unlock()
	f := files.byName[request.Name]
	if f == nil || !s.link.CarriesFiles() {
		return nil, nil, errors.New("it shares no file of that name")
	}
	f, err := link.Dup(f)
	if err != nil {
		return nil, nil, err
	}
	return new(proto.None), []*os.File{f}, nil
}
