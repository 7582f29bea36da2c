package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// protocol numbers the messages between agents, which must match.
const protocol = 2

// greeting is the first message each way on a connection.
type greeting struct {
	Protocol int `msgpack:"protocol"`
	// Refusal, in the listener's greeting, ends the connection.
	Refusal string `msgpack:"refusal,omitempty"`

	// For a control link.
	Card      *metadata.Card `msgpack:"card,omitempty"`
	Timeout   time.Duration  `msgpack:"timeout,omitempty"`
	Plaintext bool           `msgpack:"plaintext,omitempty"`
	Fence     uint32         `msgpack:"fence,omitempty"`
	// Link is the number of the sender's latest link that has gone down or, for
	// a data lane, of the link that the lane belongs to.
	Link uint64 `msgpack:"link,omitempty"`

	// For a data lane.
	Backend string `msgpack:"backend,omitempty"`
	Spec    []byte `msgpack:"spec,omitempty"`
}

func (g *greeting) receive(c *link.Conn) error {
	switch err := c.Receive(g); {
	case err != nil:
		return err
	case g.Refusal != "":
		return fmt.Errorf("it refused: %q", g.Refusal)
	case g.Protocol != protocol:
		return fmt.Errorf("it speaks protocol %d, and this release speaks %d", g.Protocol, protocol)
	}
	return nil
}

func (a *Agent) listen() error {
	var listeners []net.Listener
	// Serve reads the addresses, so it starts last, even if only to close.
	defer func() {
		for _, l := range listeners {
			a.background.Go(func() { a.id.Serve(a.ctx, l, a.config.Timeout, a.accept) })
		}
	}()
	if uses(&a.card, true) {
		name := fmt.Sprintf("ferry-%x", a.id.ID[:12])
		if a.socket = "@" + name; a.config.SocketDir != "" {
			dir, err := filepath.Abs(a.config.SocketDir)
			if err != nil {
				return xfer.Errorf(xfer.ErrInvalid, "%w", err)
			}
			a.socket = filepath.Join(dir, name)
		}
		l, err := net.Listen("unix", a.socket)
		if err != nil {
			return xfer.Errorf(xfer.ErrInvalid, "%w", err)
		}
		listeners = append(listeners, l)
	}
	if !uses(&a.card, false) {
		return nil
	}
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	l, err := config.Listen(a.ctx, "tcp", a.config.Listen)
	if err != nil {
		return xfer.Errorf(xfer.ErrInvalid, "%w; Config.Listen or FERRY_LISTEN sets the host:port", err)
	}
	listeners = append(listeners, l)
	addrs, err := link.Addresses(l)
	if err != nil {
		return xfer.Errorf(xfer.ErrNotSupported, "%w; set Config.Listen to one address", err)
	}
	a.addrs, a.dialSelf = addrs, addrs[max(0, len(addrs)-2):]
	if len(a.config.Advertise) > 0 {
		a.addrs = withPort(a.config.Advertise, l.Addr().(*net.TCPAddr).Port)
	}
	a.addrs = a.addrs[:min(len(a.addrs), metadata.MaxAddrs)]
	return nil
}

func withPort(addrs []string, port int) (out []string) {
	for _, addr := range addrs {
		if _, _, err := net.SplitHostPort(addr); err != nil {
			addr = net.JoinHostPort(strings.Trim(addr, "[]"), fmt.Sprint(port))
		}
		out = append(out, addr)
	}
	return out
}

// Addrs lists the TCP addresses in the agent's metadata.
func (a *Agent) Addrs() []string { return append([]string(nil), a.addrs...) }

// sameUser fails for a Unix socket to another user. Mapping memory shows a peer
// whole allocations, which is safe only where it could read them anyway.
func sameUser(c *link.Conn) error {
	if _, unix := c.Sock.(*net.UnixConn); !unix {
		return nil
	}
	cred, err := c.Credentials()
	if err == nil && int(cred.Uid) != os.Geteuid() {
		err = errors.New("it runs as another user")
	}
	return err
}

// accept handles a connection that has shown our token.
func (a *Agent) accept(ctx context.Context, c *link.Conn) {
	var theirs greeting
	err := c.During(ctx, func() error {
		err := cmp.Or(theirs.receive(c), sameUser(c))
		if err != nil {
			refuse(c, err)
		}
		return err
	})
	switch {
	case err != nil:
	case theirs.Backend != "":
		a.acceptLane(ctx, c, &theirs)
	default:
		a.acceptLink(ctx, c, &theirs)
	}
}

func refuse(c *link.Conn, why error) {
	_ = c.Send(&greeting{Protocol: protocol, Refusal: why.Error()}) // a courtesy
	c.Close()
}

func (a *Agent) acceptLink(ctx context.Context, c *link.Conn, theirs *greeting) {
	if theirs.Card == nil || theirs.Card.Check() != nil || theirs.Card.Incarnation != c.Peer || c.Peer == a.id.ID {
		refuse(c, errors.New("the greeting does not match the certificate"))
		return
	}
	p, err := a.meet(theirs.Card, false)
	if err != nil {
		refuse(c, err)
		return
	}
	defer p.unclaim()
	ours := p.greeting()
	if c.During(ctx, func() error { return c.Send(ours) }) == nil {
		_ = p.adopt(ctx, c, ours, theirs) // the dialler reports it
	}
}
