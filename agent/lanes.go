package agent

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

// OpenLane implements backend.Control.
func (s *session) OpenLane(ctx context.Context, name string, lane *backend.Lane) ([]byte, error) {
	if lane.TCP {
		reply, err := s.dialLane(ctx, name, lane)
		if err != nil {
			err = fmt.Errorf("%w%s", err, advice)
		}
		return reply, err
	}
	near, far, err := link.Pair()
	if err != nil {
		link.CloseFiles(lane.File)
		return nil, err
	}
	files := []*os.File{far}
	if lane.File != nil {
		files = append(files, lane.File)
	}
	ans, err := s.call(ctx, callLane, &call{Backend: name, Spec: lane.Spec}, files...)
	if err != nil {
		near.Close()
		return nil, err
	}
	link.CloseFiles(ans.files...)
	lane.Conn = near
	return ans.Spec, nil
}

func (s *session) dialLane(ctx context.Context, name string, lane *backend.Lane) ([]byte, error) {
	c, err := s.peer.dialTCP(ctx)
	if err != nil {
		return nil, err
	}
	ours, theirs := &greeting{Protocol: protocol, Link: s.number, Backend: name, Spec: lane.Spec}, new(greeting)
	if err := c.During(ctx, func() error { return exchange(c, ours, theirs) }); err != nil {
		return nil, err
	}
	if lane.Conn = c; s.info.Plaintext {
		c.DropTLS()
	}
	return theirs.Spec, nil
}

// admitLane hands a lane to its backend. If it succeeds, start must be called.
func (s *session) admitLane(name string, lane *backend.Lane) (reply []byte, start func(), err error) {
	conn := s.conns[name]
	if conn == nil {
		return nil, nil, fmt.Errorf("backend %q is off", name)
	}
	if !s.users.Enter() {
		return nil, nil, xfer.ErrPeerDown
	}
	leave := func() {
		s.lanes.Add(-1)
		s.users.Leave()
	}
	var serve func()
	if s.lanes.Add(1) > maxLanes {
		err = errors.New("too many data connections")
	} else {
		reply, serve, err = conn.Accept(lane)
	}
	if err != nil {
		leave()
		return nil, nil, err
	}
	return reply, func() {
		s.peer.agent.background.Go(func() {
			defer leave()
			defer lane.Conn.Close()
			defer context.AfterFunc(s.link.Context(), lane.Conn.Close)()
			serve()
		})
	}, nil
}

// maxLanes bounds what one peer can make us serve.
const maxLanes = 256

func (s *session) serveLocalLane(c *call, files []*os.File) (*answer, error) {
	if len(files) == 0 {
		return nil, errors.New("the lane came without its socket")
	}
	conn, err := link.FileConn(files[0])
	if err != nil {
		return nil, err
	}
	lane := &backend.Lane{Conn: conn, Spec: c.Spec}
	if len(files) > 1 {
		lane.File = files[1]
	}
	reply, start, err := s.admitLane(c.Backend, lane)
	if err != nil {
		conn.Close()
		return nil, err
	}
	start()
	return &answer{Spec: reply}, nil
}

func (a *Agent) acceptLane(ctx context.Context, c *link.Conn, theirs *greeting) {
	var s *session
	if p := a.peers.withID(c.Peer); p != nil && p.awaitLink(ctx) == nil { // the peer's end may be ready first
		p.mu.Lock()
		s = p.session
		p.mu.Unlock()
	}
	if s == nil || s.number != theirs.Link {
		refuse(c, errors.New("the lane's control link is down"))
		return
	}
	reply, start, err := s.admitLane(theirs.Backend, &backend.Lane{Conn: c, TCP: true, Spec: theirs.Spec})
	if err != nil {
		refuse(c, err)
		return
	}
	// If this fails the socket is closed, and serving it only cleans up.
	_ = c.During(ctx, func() error { return c.Send(&greeting{Protocol: protocol, Spec: reply}) })
	if s.info.Plaintext {
		c.DropTLS()
	}
	start()
}
