package peer

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/xfer"
)

func (c *control) OpenLane(ctx context.Context, lane *backend.Lane) ([]byte, error) {
	request := &proto.Lane{Link: c.session.theirs, Backend: c.backend, Spec: lane.Spec}
	if lane.TCP {
		link.CloseFiles(lane.File)
		return c.session.dialLane(ctx, request, lane)
	} else if !c.session.link.CarriesFiles() {
		link.CloseFiles(lane.File)
		return nil, errors.New("only a TCP lane can reach this peer")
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
	opened, reply, err := call(ctx, c.session, proto.OpenLane, request, files...)
	if err != nil {
		near.Drop()
		return nil, err
	}
	link.CloseFiles(reply.Files...)
	lane.Conn = near
	return opened.Spec, nil
}

func (s *Session) dialLane(ctx context.Context, request *proto.Lane, lane *backend.Lane) ([]byte, error) {
	target := s.peer.target.Load()
	if target == nil {
		return nil, errInvalidated
	}
	c, err := s.peer.table.Network.DialTCP(ctx, target)
	var reply *proto.Message
	if err == nil {
		reply, err = proto.Exchange(ctx, c, proto.OpenLane.Request(request), proto.MaxHandshake)
	}
	if err != nil {
		return nil, fmt.Errorf("%w%s", err, advice)
	}
	opened, err := proto.OpenLane.Result(reply)
	if err != nil {
		c.Drop()
		return nil, err
	}
	if lane.Conn = c; s.plaintext {
		c.DropTLS()
	}
	return opened.Spec, nil
}

// laneKind is what parallel lanes have in common.
type laneKind struct{ backend, spec string }

// maxLanes bounds what one peer can make us serve.
const maxLanes = 256

// countLane makes room for a lane. A process that is short of open files serves
// only one of a kind, which is slower but leaves room for other peers.
func (s *Session) countLane(kind laneKind, c *link.Conn) error {
	left, limit := c.FilesLeft()
	s.mu.Lock()
	defer s.mu.Unlock()
	total := 0
	for _, n := range s.lanes {
		total += n
	}
	switch {
	case total == maxLanes:
		return errors.New("too many data connections")
	case s.lanes[kind] > 0 && left < limit/4:
		return fmt.Errorf("it has used most of its %d open files", limit)
	case !s.serving.Enter():
		return xfer.ErrPeerDown
	}
	s.lanes[kind]++
	return nil
}

func (s *Session) uncountLane(kind laneKind) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lanes[kind]--; s.lanes[kind] == 0 {
		delete(s.lanes, kind)
	}
	s.serving.Leave()
}

// admitLane hands a lane to its backend. If it succeeds, serve must be called, in a goroutine of its own.
func (s *Session) admitLane(request *proto.Lane, c *link.Conn, lane *backend.Lane) (reply *proto.Lane, serve func(), err error) {
	conn, kind := s.conns[request.Backend], laneKind{request.Backend, string(request.Spec)}
	if conn == nil {
		return nil, nil, fmt.Errorf("backend %q is off", request.Backend)
	} else if err := s.countLane(kind, c); err != nil {
		return nil, nil, err
	}
	lane.Conn, lane.Spec = c, request.Spec
	spec, run, err := conn.Accept(lane)
	if err != nil {
		s.uncountLane(kind)
		return nil, nil, err
	}
	return &proto.Lane{Spec: spec}, func() {
		defer s.uncountLane(kind)
		defer c.Drop()
		defer context.AfterFunc(s.link.Context(), c.Drop)()
		run()
	}, nil
}

func (s *Session) serveLocalLane(request *proto.Lane, files []*os.File) (*proto.Lane, []*os.File, error) {
	if len(files) == 0 {
		return nil, nil, errors.New("the lane came without its socket")
	}
	c, err := link.FileConn(files[0])
	if err != nil {
		return nil, nil, err
	}
	lane := new(backend.Lane)
	if len(files) > 1 {
		lane.File = files[1]
	}
	reply, serve, err := s.admitLane(request, c, lane)
	if err != nil {
		c.Drop()
		return nil, nil, err
	}
	go serve()
	return reply, nil, nil
}

func (t *Table) acceptLane(ctx context.Context, c *link.Conn, request *proto.Message) {
	var s *Session
	var serve func()
	// If the answer fails the socket is closed, and serving it only cleans up.
	proto.Answer(ctx, c, proto.OpenLane.Serve(request, func(lane *proto.Lane) (reply *proto.Lane, err error) {
		if s = t.sessionOf(ctx, c.Peer, lane.Link); s == nil {
			return nil, errors.New("the lane's control link is down")
		}
		reply, serve, err = s.admitLane(lane, c, &backend.Lane{TCP: true})
		return reply, err
	}))
	if serve == nil {
		return
	} else if s.plaintext {
		c.DropTLS()
	}
	go serve()
}

// sessionOf returns the session for which we sent the Hello of that number, if
// it is up. The peer's end of a link may be ready before ours.
func (t *Table) sessionOf(ctx context.Context, id link.ID, number uint64) (s *Session) {
	t.mu.RLock()
	p := t.byID[id]
	t.mu.RUnlock()
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	_ = p.changed.Until(ctx, &p.mu, func() bool { // if ctx ends there is none
		if linked := p.linked(); linked != nil && linked.ours == number {
			s = linked
		}
		return s != nil || p.accepting == 0 && p.next == nil && p.state != dialing
	})
	return s
}
