package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// errand is the one request on a connection to a metadata listener, or its reply.
type errand struct {
	Fetch   bool   `msgpack:"fetch,omitempty"`
	Forget  string `msgpack:"forget,omitempty"`
	Blob    []byte `msgpack:"blob,omitempty"`
	Refusal string `msgpack:"refusal,omitempty"`
}

const maxErrand = metadata.MaxSize + 64<<10

func (c *Config) sharedIdentity() (id *link.Identity, err error) {
	secret, file := []byte(c.Secret), c.SecretFile
	if c.Secret == "" && file == "" {
		file, err = link.UserSecret()
	}
	if c.Secret == "" && err == nil {
		secret, err = os.ReadFile(file)
	}
	if err == nil {
		id, err = link.SharedIdentity(string(secret))
	}
	if err != nil {
		return nil, xfer.Errorf(xfer.ErrInvalid, "%w; FERRY_SECRET or FERRY_SECRET_FILE sets the secret", err)
	}
	return id, nil
}

func (a *Agent) listenForErrands() error {
	addr := a.config.MetadataListen
	if addr == "" {
		return nil
	}
	if host, port, err := net.SplitHostPort(addr); err == nil && host == "" {
		host, _, _ = net.SplitHostPort(a.config.Listen) // a bad one is reported where it is used
		addr = net.JoinHostPort(host, port)
	}
	id, err := a.shared()
	if err != nil {
		return err
	}
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return xfer.Errorf(xfer.ErrInvalid, "the metadata listener: %w", err)
	}
	a.metadataAddr = l.Addr().String()
	a.background.Go(func() { id.Serve(a.ctx, l, a.config.Timeout, a.serveErrand) })
	return nil
}

// MetadataAddr is where Config.MetadataListen is bound, or empty.
func (a *Agent) MetadataAddr() string { return a.metadataAddr }

func (a *Agent) serveErrand(ctx context.Context, c *link.Conn) {
	defer c.Close()
	_ = c.During(ctx, func() error { // the visitor reports it
		var in, out errand
		err := c.ReceiveUpTo(maxErrand, &in)
		switch {
		case err != nil:
			return err
		case in.Fetch:
			out.Blob, err = a.GetLocalMD()
		case in.Forget != "":
			if err = a.InvalidateRemoteMD(in.Forget); errors.Is(err, xfer.ErrUnknownPeer) {
				err = nil
			}
		default:
			_, err = a.LoadRemoteMD(in.Blob)
		}
		if err != nil {
			out.Refusal = err.Error()
		}
		return c.Send(&out)
	})
}

// visit tries until the listener is up, and returns the blob in its reply.
func (a *Agent) visit(ctx context.Context, addr string, e *errand) ([]byte, error) {
	id, err := a.shared()
	if err != nil {
		return nil, err
	} else if _, _, err := net.SplitHostPort(addr); err != nil {
		return nil, xfer.Errorf(xfer.ErrInvalid, "%w", err)
	}
	var last error
	for pause := time.Millisecond; ; pause = min(pause+pause/4, 500*time.Millisecond) {
		var reply errand
		c, err := id.Dial(ctx, "tcp", addr, link.Target{ID: id.ID, Token: id.Token})
		if err == nil {
			err = c.During(ctx, func() error { return cmp.Or(c.Send(e), c.ReceiveUpTo(maxErrand, &reply)) })
			c.Close()
		}
		switch {
		case errors.Is(err, link.ErrWrongAgent):
			return nil, xfer.Errorf(xfer.ErrInvalid, "%s has a different secret, or is no metadata listener; give both agents one FERRY_SECRET", addr)
		case reply.Refusal != "":
			return nil, xfer.Errorf(xfer.ErrBadMetadata, "%s refused: %q", addr, reply.Refusal)
		case err == nil:
			return reply.Blob, nil
		case e.Forget != "" && errors.Is(err, syscall.ECONNREFUSED): // it has gone, with all that it knew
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
