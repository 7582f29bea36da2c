package agent

import (
	"context"
	"errors"
	"os"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

// ShareFile lets peers on this host open f under a name, until stop is called.
// Memory that they map through it is outside the agent's care: it stays mapped
// whatever happens to the connection, as pointers in users' kernels must.
func (a *Agent) ShareFile(name string, f *os.File) (stop func()) {
	a.files.Store(name, f)
	return func() { a.files.CompareAndDelete(name, f) }
}

// OpenRemoteFile returns a copy of what a peer on this host has given to ShareFile.
func (a *Agent) OpenRemoteFile(ctx context.Context, peer, name string) (f *os.File, err error) {
	err = a.withSession(ctx, "open file", peer, func(ctx context.Context, s *session) error {
		if s.info.NotLocal != nil {
			return xfer.Errorf(xfer.ErrNotSupported, "%w", s.info.NotLocal)
		}
		ans, err := s.call(ctx, callFile, &call{Spec: []byte(name)})
		switch {
		case err != nil && (s.down() != nil || ctx.Err() != nil):
			return err
		case err != nil:
			return xfer.Errorf(xfer.ErrInvalid, "%w", err)
		case len(ans.files) != 1:
			link.CloseFiles(ans.files...)
			return s.broken(errors.New("an answer without its file"))
		}
		f = ans.files[0]
		return nil
	})
	return f, err
}

func (s *session) serveFile(name string) (*answer, error) {
	found, _ := s.peer.agent.files.Load(name)
	f, _ := found.(*os.File)
	if f == nil || s.info.NotLocal != nil {
		return nil, errors.New("it shares no file of that name")
	}
	f, err := link.Dup(f)
	return &answer{files: []*os.File{f}}, err
}
