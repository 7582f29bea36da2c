package peer

import (
	"cmp"
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/xfer"
)

// call makes a request over a session's link. It closes files, and the caller
// closes those of the reply. A refusal is a *proto.Refusal; any other error
// means that ctx has ended or the link is down.
func call[Request, Reply any](ctx context.Context, s *Session, method proto.Method[Request, Reply], body *Request, files ...*os.File,
) (*Reply, *proto.Message, error) {
	request := s.peer.stamp(method.Request(body))
	if target := s.peer.target.Load(); target != nil {
		request.Token = &target.Token
	}
	frame, err := s.link.Call(ctx, link.Frame{Method: method.ID, Body: request.Encode(), Files: files})
	if err != nil {
		return nil, nil, cmp.Or(s.Err(), err)
	}
	reply, err := proto.Decode(frame.Body)
	if err == nil {
		s.peer.observe(reply.Clock)
		var result *Reply
		if result, err = method.Result(reply); err == nil {
			reply.Files = frame.Files
			return result, reply, nil
		}
	}
	link.CloseFiles(frame.Files...)
	if _, refused := errors.AsType[*proto.Refusal](err); !refused {
		err = s.broken(err)
	}
	return nil, nil, err
}

// demand makes a call that the peer may not refuse. If it fails, ctx has ended or the link is down.
func demand[Request any](ctx context.Context, s *Session, method proto.Method[Request, proto.None], body *Request) (proto.Clock, error) {
	_, reply, err := call(ctx, s, method, body)
	if _, refused := errors.AsType[*proto.Refusal](err); refused {
		err = s.broken(err)
	}
	if err != nil {
		return proto.Clock{}, err
	}
	link.CloseFiles(reply.Files...)
	return reply.Clock, nil
}

// broken takes down a link whose peer has sent nonsense.
func (s *Session) broken(err error) error {
	s.link.Fail(fmt.Errorf("%w: %w", link.ErrProtocol, err))
	return s.Err()
}

// Serve implements link.Handler.
func (s *Session) Serve(f link.Frame) link.Frame {
	defer link.CloseFiles(f.Files...)
	var reply *proto.Message
	if request, err := proto.Decode(f.Body); err != nil {
		reply = proto.Refuse(s.broken(err))
	} else {
		request.Files = f.Files
		s.peer.observe(request.Clock)
		reply = s.serve(request)
	}
	// The clock is read last. So either a fence finds the leases that this reply grants, or the reply tells of the fence.
	return link.Frame{Body: s.peer.stamp(reply).Encode(), Files: reply.Files}
}

func (s *Session) serve(request *proto.Message) *proto.Message {
	p := s.peer
	switch request.Method {
	case proto.Ping.ID:
		return proto.Ping.Serve(request, func(none *proto.None) (*proto.None, error) { return none, nil })
	case proto.Revoke.ID:
		return proto.Revoke.Serve(request, func(r *proto.Revocation) (*proto.None, error) {
			p.View.release(p.View.retire(*r))
			return new(proto.None), nil
		})
	case proto.Fence.ID:
		return proto.Fence.Serve(request, func(none *proto.None) (*proto.None, error) {
			p.fencedTickets().wait()
			return none, nil
		})
	case proto.Lease.ID:
		return serveHolder(s, request, proto.Lease, s.serveLease)
	case proto.OpenLane.ID:
		return serveHolder(s, request, proto.OpenLane, s.serveLocalLane)
	case proto.OpenFile.ID:
		return serveHolder(s, request, proto.OpenFile, s.serveFile)
	}
	return proto.RefuseUnknown(request)
}

// serveHolder serves a method that is only for holders of our metadata. Handle
// is given the request's files, and returns those of the reply.
func serveHolder[Request, Reply any](s *Session, request *proto.Message, method proto.Method[Request, Reply],
	handle func(*Request, []*os.File) (*Reply, []*os.File, error),
) *proto.Message {
	if request.Token == nil || subtle.ConstantTimeCompare(request.Token[:], s.peer.table.Network.Self().Token[:]) != 1 {
		return proto.Refuse(errors.New("the caller does not hold this agent's metadata"))
	} else if s.Err() != nil || !s.serving.Enter() {
		return proto.Refuse(xfer.ErrPeerDown)
	}
	defer s.serving.Leave()
	var files []*os.File
	reply := method.Serve(request, func(body *Request) (result *Reply, err error) {
		result, files, err = handle(body, request.Files)
		return result, err
	})
	reply.Files = files
	return reply
}
