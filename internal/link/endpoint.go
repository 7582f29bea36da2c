package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// Endpoint is an agent's listeners, and its way of dialling others.
type Endpoint struct {
	ID     *Identity
	Socket string // the Unix socket, or empty

	listeners []net.Listener
	addresses *addresses // nil without a TCP listener
	serving   sync.WaitGroup
}

// ListenUnix binds a socket in dir or, if that is empty, an abstract one.
func (e *Endpoint) ListenUnix(dir string) error {
	name := fmt.Sprintf("ferry-%x", e.ID.ID[:12])
	if e.Socket = "@" + name; dir != "" {
		dir, err := filepath.Abs(dir)
		if err != nil {
			return err
		}
		e.Socket = filepath.Join(dir, name)
	}
	l, err := nofork.Listen("unix", e.Socket)
	if err == nil {
		e.listeners = append(e.listeners, l)
	}
	return err
}

// ListenTCP binds addr. Advertise, unless it is empty, is what peers are told to dial.
func (e *Endpoint) ListenTCP(addr string, advertise []string) error {
	l, err := nofork.Listen("tcp", addr)
	if err != nil {
		return err
	}
	e.listeners = append(e.listeners, l)
	e.addresses, err = newAddresses(l.Addr().(*net.TCPAddr).AddrPort(), advertise)
	return err
}

// Addrs returns the TCP addresses that peers should dial now, and whether they have changed since the last call.
func (e *Endpoint) Addrs() (addrs []string, changed bool) {
	if e.addresses == nil {
		return nil, false
	}
	return e.addresses.current()
}

// Self is the target by which the agent dials itself.
func (e *Endpoint) Self() *Target {
	t := &Target{ID: e.ID.ID, Token: e.ID.Token, SameHost: true}
	if e.addresses != nil {
		t.Addrs = e.addresses.own
	}
	return t
}

// Serve starts Identity.Serve on each listener, for callers of this user on the Unix socket, and for all over TCP.
func (e *Endpoint) Serve(ctx context.Context, timeout time.Duration, log *slog.Logger, handle func(context.Context, *Conn)) {
	for _, l := range e.listeners {
		e.serving.Go(func() {
			e.ID.Serve(ctx, l, timeout, log, func(ctx context.Context, c *Conn) {
				if c.Local && sameUser(c) != nil {
					c.Drop()
					return
				}
				handle(ctx, c)
			})
		})
	}
}

// Close frees the listeners. If Serve was called, its context must have ended.
func (e *Endpoint) Close() {
	e.serving.Wait()
	for _, l := range e.listeners {
		_ = l.Close() // Serve may have closed it
	}
	if e.addresses != nil {
		e.addresses.close()
	}
}

// sameUser fails for a Unix socket to another user. Mapping memory shows a peer
// whole allocations, which is safe only where it could read them anyway.
func sameUser(c *Conn) error {
	cred, err := c.Credentials()
	if err == nil && int(cred.Uid) != os.Geteuid() {
		err = errors.New("it runs as another user")
	}
	return err
}

// Dial connects for a control link. It prefers the Unix socket, which the backends for one host need.
func (e *Endpoint) Dial(ctx context.Context, t *Target) (*Conn, error) {
	if t.Socket != "" && t.SameHost && e.Socket != "" {
		c, err := e.ID.Dial(ctx, "unix", t.Socket, t)
		if err == nil {
			if err = sameUser(c); err == nil {
				return c, nil
			}
			c.Drop()
		}
		if len(t.Addrs) == 0 || ctx.Err() != nil {
			return nil, err
		}
	}
	return e.DialTCP(ctx, t)
}

// DialTCP tries the address that last worked first.
func (e *Endpoint) DialTCP(ctx context.Context, t *Target) (*Conn, error) {
	addrs := t.Addrs
	if !t.SameHost {
		// Its loopback addresses are ours here. If it has no others, a tunnel may be meant.
		if routable := slices.DeleteFunc(slices.Clone(addrs), isLoopback); len(routable) > 0 {
			addrs = routable
		}
	}
	if worked := t.worked.Load(); worked != nil {
		i := slices.Index(addrs, *worked)
		addrs = slices.Concat(addrs[i:i+1], addrs[:i], addrs[i+1:])
	}
	return e.ID.dialAny(ctx, addrs, t)
}

func isLoopback(addr string) bool {
	parsed, err := netip.ParseAddrPort(addr)
	return err == nil && parsed.Addr().IsLoopback()
}
