package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/xfer"
)

// The calls that agents make over a control link.
const (
	callAsk    = iota // initiator to owner: lease these regions, and grant access
	callLane          // initiator to owner: serve this socket
	callRevoke        // owner to initiator: let go of these regions
	callFence         // owner to initiator: end your earlier requests
	callFile          // either way: send a file that ShareFile was given
	callPing          // either way: answer
)

// call is the body of every call, each of which uses some of the fields.
type call struct {
	// Token is the callee's. The side that did not dial has not shown it yet.
	Token   link.Token `msgpack:"token"`
	Backend string     `msgpack:"backend,omitempty"`
	Gens    []uint64   `msgpack:"gens,omitempty"`
	Parts   []uint32   `msgpack:"parts,omitempty"`
	Spec    []byte     `msgpack:"spec,omitempty"`
	Epoch   uint32     `msgpack:"epoch,omitempty"`
}

// answer is the body of every reply.
type answer struct {
	Refusal string  `msgpack:"refusal,omitempty"`
	Grants  []grant `msgpack:"grants,omitempty"`
	Spec    []byte  `msgpack:"spec,omitempty"`
	// Fence, in place of Grants, is an epoch that the caller has yet to learn of.
	Fence uint32 `msgpack:"fence,omitempty"`

	files []*os.File
}

// call closes files, and the caller closes those of the answer.
func (s *session) call(ctx context.Context, method uint8, c *call, files ...*os.File) (*answer, error) {
	if contact := s.peer.contact.Load(); contact != nil {
		c.Token = contact.target.Token
	}
	reply, err := s.link.Call(ctx, link.Frame{Method: method, Body: wire.Marshal(c), Files: files})
	if err != nil {
		return nil, cmp.Or(s.down(), err)
	}
	ans := &answer{files: reply.Files}
	if err = wire.Unmarshal(reply.Body, ans); err != nil {
		err = s.broken(err)
	} else if ans.Refusal != "" {
		err = fmt.Errorf("the peer refused: %s", ans.Refusal)
	}
	if err != nil {
		link.CloseFiles(reply.Files...)
		return nil, err
	}
	return ans, nil
}

// demand makes a call that the peer may not refuse. If it fails, the link is down.
func (s *session) demand(method uint8, c *call) error {
	ans, err := s.call(context.Background(), method, c)
	if err != nil {
		return s.broken(err)
	}
	link.CloseFiles(ans.files...)
	return nil
}

// broken takes down a link whose peer has sent nonsense.
func (s *session) broken(err error) error {
	s.link.Fail(fmt.Errorf("%w: %w", link.ErrProtocol, err))
	return s.down()
}

// Serve implements link.Handler.
func (s *session) Serve(f link.Frame) link.Frame {
	defer link.CloseFiles(f.Files...)
	ans, err := s.serve(f)
	if err != nil {
		ans = &answer{Refusal: err.Error()}
	}
	return link.Frame{Body: wire.Marshal(ans), Files: ans.files}
}

func (s *session) serve(f link.Frame) (*answer, error) {
	<-s.installed
	var c call
	if err := wire.Unmarshal(f.Body, &c); err != nil {
		return nil, s.broken(err)
	}
	// These are never refused. The answer to the last two is a promise that we have stopped.
	switch view := &s.peer.view; f.Method {
	case callPing:
		return &answer{}, nil
	case callRevoke:
		view.release(view.retire(c.Gens))
		return &answer{}, nil
	case callFence:
		s.peer.fenced(c.Epoch).wait()
		return &answer{}, nil
	}
	if !s.peer.agent.id.Holds(c.Token) {
		return nil, errors.New("the caller does not hold this agent's metadata")
	}
	if s.link.Context().Err() != nil || !s.users.Enter() {
		return nil, xfer.ErrPeerDown
	}
	defer s.users.Leave()
	switch f.Method {
	case callAsk:
		return s.serveAsk(&c)
	case callFile:
		return s.serveFile(string(c.Spec))
	}
	return s.serveLocalLane(&c, f.Files)
}
