package discovery

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/nofork"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Direct exchanges metadata with other agents' listeners, and may run one. All
// who have the secret share one identity, so they need no metadata to connect.
type Direct struct {
	// Addr is where the listener is bound, or empty.
	Addr string

	identity func() (*link.Identity, error)
	serving  sync.WaitGroup
}

// Host is the agent behind a listener.
type Host interface {
	GetLocalMD() ([]byte, error)
	LoadRemoteMD(blob []byte) (name string, err error)
	InvalidateRemoteMD(name string) error
}

const maxMessage = metadata.MaxSize + proto.MaxHandshake

// NewDirect takes the secret or, if that is empty, a file that has it. The default is the user's, made on first use.
func NewDirect(secret, file string) *Direct {
	return &Direct{identity: sync.OnceValues(func() (*link.Identity, error) {
		id, err := sharedIdentity(secret, file)
		if err != nil {
			return nil, xfer.Errorf(xfer.ErrInvalid, "%w; FERRY_SECRET or FERRY_SECRET_FILE sets the secret", err)
		}
		return id, nil
	})}
}

func sharedIdentity(secret, file string) (_ *link.Identity, err error) {
	if secret != "" {
		return link.SharedIdentity(secret)
	} else if file == "" {
		if file, err = link.UserSecret(); err != nil {
			return nil, err
		}
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	return link.SharedIdentity(string(text))
}

// Listen serves host at addr until ctx ends.
func (d *Direct) Listen(ctx context.Context, addr string, timeout time.Duration, log *slog.Logger, host Host) error {
	id, err := d.identity()
	if err != nil {
		return err
	}
	l, err := nofork.Listen("tcp", addr)
	if err != nil {
		return xfer.Errorf(xfer.ErrInvalid, "the metadata listener: %w", err)
	}
	d.Addr = l.Addr().String()
	d.serving.Go(func() {
		id.Serve(ctx, l, timeout, log, func(ctx context.Context, c *link.Conn) {
			defer c.Drop()
			if request, err := proto.Receive(ctx, c, maxMessage); err == nil {
				proto.Answer(ctx, c, serve(host, request))
			}
		})
	})
	return nil
}

// Wait returns once the listener has stopped.
func (d *Direct) Wait() { d.serving.Wait() }

func serve(host Host, request *proto.Message) *proto.Message {
	switch request.Method {
	case proto.FetchMetadata.ID:
		return proto.FetchMetadata.Serve(request, func(*proto.None) (*proto.Blob, error) {
			blob, err := host.GetLocalMD()
			return &proto.Blob{Blob: blob}, err
		})
	case proto.LoadMetadata.ID:
		return proto.LoadMetadata.Serve(request, func(b *proto.Blob) (*proto.None, error) {
			_, err := host.LoadRemoteMD(b.Blob)
			return new(proto.None), err
		})
	case proto.ForgetMetadata.ID:
		return proto.ForgetMetadata.Serve(request, func(n *proto.Name) (*proto.None, error) {
			if err := host.InvalidateRemoteMD(n.Name); err != nil && !errors.Is(err, xfer.ErrUnknownPeer) {
				return nil, err
			}
			return new(proto.None), nil
		})
	}
	return proto.RefuseUnknown(request)
}

// Fetch returns the metadata of the agent that listens at addr.
func (d *Direct) Fetch(ctx context.Context, addr string) ([]byte, error) {
	reply, err := request(ctx, d, addr, proto.FetchMetadata, new(proto.None))
	if err != nil {
		return nil, err
	}
	return reply.Blob, nil
}

// Send has the agent at addr load a blob.
func (d *Direct) Send(ctx context.Context, addr string, blob []byte) error {
	_, err := request(ctx, d, addr, proto.LoadMetadata, &proto.Blob{Blob: blob})
	return err
}

// Invalidate has the agent at addr forget the named one's metadata.
func (d *Direct) Invalidate(ctx context.Context, addr, name string) error {
	_, err := request(ctx, d, addr, proto.ForgetMetadata, &proto.Name{Name: name})
	return err
}

// request tries until the listener is up.
func request[Request, Reply any](ctx context.Context, d *Direct, addr string, method proto.Method[Request, Reply], body *Request) (*Reply, error) {
	id, err := d.identity()
	if err != nil {
		return nil, err
	} else if _, _, err := net.SplitHostPort(addr); err != nil {
		return nil, xfer.Errorf(xfer.ErrInvalid, "%w", err)
	}
	var last error
	for pause := time.Millisecond; ; pause = min(pause+pause/4, 500*time.Millisecond) {
		var reply *proto.Message
		c, err := id.Dial(ctx, "tcp", addr, &link.Target{ID: id.ID, Token: id.Token})
		if err == nil {
			reply, err = proto.Exchange(ctx, c, method.Request(body), maxMessage)
			c.Drop()
		}
		switch {
		case errors.Is(err, link.ErrWrongAgent):
			return nil, xfer.Errorf(xfer.ErrInvalid, "%s has a different secret, or is no metadata listener; give both agents one FERRY_SECRET", addr)
		case errors.Is(err, proto.ErrVersion):
			return nil, xfer.Errorf(xfer.ErrNotSupported, "%s: %w", addr, err)
		case err == nil:
			result, err := method.Result(reply)
			if err != nil {
				return nil, xfer.Errorf(xfer.ErrBadMetadata, "%s: %w", addr, err)
			}
			return result, nil
		case method.ID == proto.ForgetMetadata.ID && errors.Is(err, syscall.ECONNREFUSED): // it has gone, with all that it knew
			return nil, nil
		case last == nil || ctx.Err() == nil:
			last = err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: no metadata listener answers at %s: %w", context.Cause(ctx), addr, last)
		}
	}
}
