package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

// MakeConnection connects to a peer now, rather than on first need. From then
// on each side learns if the other goes down.
func (a *Agent) MakeConnection(ctx context.Context, name string) error {
	return a.withSession(ctx, "connect", name, func(context.Context, *session) error { return nil })
}

// withSession is do, for a method that needs a link to the named peer.
func (a *Agent) withSession(ctx context.Context, op, name string, f func(context.Context, *session) error) error {
	return a.do(op, name, func() error {
		p, err := a.peer(name)
		if err != nil {
			return err
		}
		ctx, cancel := a.bounded(ctx, 2*a.config.Timeout) // the attempt's own error comes first
		defer cancel()
		s, err := p.connect(ctx)
		if err != nil {
			return err
		}
		defer s.users.Leave()
		return f(ctx, s)
	})
}

// attempt is one try at making a link, which all who need one share.
type attempt struct {
	done chan struct{}
	err  error
}

// connect returns the peer's session, entered, dialling if there is none.
func (p *peer) connect(ctx context.Context) (*session, error) {
	for {
		p.mu.Lock()
		if err := p.goneLocked(); err != nil {
			p.mu.Unlock()
			return nil, err
		}
		if s := p.session; s != nil && s.users.Enter() {
			p.mu.Unlock()
			return s, nil
		}
		if p.dialing == nil {
			try := &attempt{done: make(chan struct{})}
			p.dialing = try
			p.agent.background.Go(func() { p.try(try) })
		}
		try, changed := p.dialing, p.changes()
		p.mu.Unlock()
		select {
		case <-changed:
		case <-try.done:
			if try.err != nil && !p.linked() {
				return nil, try.err
			}
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// goneLocked is failureLocked, except that a closing agent may still connect to deliver notifications.
func (p *peer) goneLocked() error {
	if err := p.failureLocked(); err != xfer.ErrClosed || p.agent.ctx.Err() != nil { //nolint:errorlint // returned bare
		return err
	}
	return p.gone
}

// changes returns a channel that is closed when the next link comes up. It needs p.mu.
func (p *peer) changes() <-chan struct{} {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	return p.changed
}

// awaitLink returns once the peer has a link, or ctx ends.
func (p *peer) awaitLink(ctx context.Context) error {
	p.mu.Lock()
	linked, changed := p.session != nil, p.changes()
	p.mu.Unlock()
	if linked {
		return nil
	}
	select {
	case <-changed:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (p *peer) try(try *attempt) {
	a := p.agent
	ctx, cancel := context.WithTimeoutCause(a.ctx, a.config.Timeout, xfer.Errorf(xfer.ErrTimeout, "no answer in %v", a.config.Timeout))
	defer cancel()
	err := p.dial(ctx)
	if errors.Is(err, errOtherLink) {
		err = p.awaitLink(ctx)
	}
	switch {
	case err == nil:
	case a.ctx.Err() != nil:
		err = xfer.ErrClosed
	case errors.Is(err, link.ErrWrongAgent):
		err = fmt.Errorf("%w: %w: it has restarted, so load its new metadata: %w", xfer.ErrPeerDown, xfer.ErrStale, err)
	case ctx.Err() != nil && !errors.Is(err, xfer.ErrTimeout):
		err = fmt.Errorf("%w: %w: %w%s", xfer.ErrPeerDown, context.Cause(ctx), err, advice)
	default:
		err = fmt.Errorf("%w: %w%s", xfer.ErrPeerDown, err, advice)
	}
	p.mu.Lock()
	p.dialing, try.err = nil, err
	p.mu.Unlock()
	close(try.done)
}

const advice = " (if it is running, check firewalls, and its FERRY_LISTEN and FERRY_ADVERTISE)"

var (
	errOtherLink = errors.New("the peer chose another connection")
	errNoContact = errors.New("the link to it is down, and its metadata is not loaded to dial it with")
)

func (p *peer) dial(ctx context.Context) error {
	a := p.agent
	if p.card.Incarnation == a.id.ID {
		l, err := link.Loopback()
		if err != nil {
			return err
		}
		p.adopting.Lock()
		defer p.adopting.Unlock()
		ours := p.greeting()
		p.install(l, a.links.Add(1), ours, ours)
		return nil
	}
	c, err := p.dialLink(ctx)
	if err != nil {
		return err
	}
	ours, theirs := p.greeting(), new(greeting)
	if err := c.During(ctx, func() error { return exchange(c, ours, theirs) }); err != nil {
		return err
	}
	return p.adopt(ctx, c, ours, theirs)
}

func exchange(c *link.Conn, ours, theirs *greeting) error {
	if err := c.Send(ours); err != nil {
		return err
	}
	return theirs.receive(c)
}

// dialLink prefers the Unix socket, which the backends for one host need.
func (p *peer) dialLink(ctx context.Context) (*link.Conn, error) {
	a, contact := p.agent, p.contact.Load()
	if contact == nil {
		return nil, errNoContact
	}
	if contact.socket != "" && p.card.Host == a.card.Host && uses(&a.card, true) {
		c, err := a.id.Dial(ctx, "unix", contact.socket, contact.target)
		if err == nil {
			if err = sameUser(c); err == nil {
				return c, nil
			}
			c.Close()
		}
		if len(contact.addrs) == 0 || ctx.Err() != nil {
			return nil, err
		}
	}
	return p.dialTCP(ctx)
}

// dialTCP remembers the address that worked, and tries it first the next time.
func (p *peer) dialTCP(ctx context.Context) (*link.Conn, error) {
	known := p.contact.Load()
	if known == nil {
		return nil, errNoContact
	}
	addrs := known.addrs
	if p.card.Host != p.agent.card.Host {
		// Its loopback addresses are ours here. If it has no others, a tunnel may be meant.
		if routable := slices.DeleteFunc(slices.Clone(addrs), isLoopback); len(routable) > 0 {
			addrs = routable
		}
	}
	c, err := p.agent.id.DialAny(ctx, addrs, known.target)
	if err != nil {
		return nil, err
	}
	if i := slices.Index(known.addrs, c.Sock.RemoteAddr().String()); i > 0 {
		updated := *known
		updated.addrs = slices.Concat(known.addrs[i:i+1], known.addrs[:i], known.addrs[i+1:])
		p.contact.CompareAndSwap(known, &updated)
	}
	return c, nil
}

func isLoopback(addr string) bool {
	parsed, err := netip.ParseAddrPort(addr)
	return err == nil && parsed.Addr().IsLoopback()
}

func (p *peer) greeting() *greeting {
	a := p.agent
	p.mu.Lock()
	defer p.mu.Unlock()
	g := &greeting{Protocol: protocol, Card: &a.card, Timeout: a.config.Timeout, Plaintext: a.config.Plaintext, Fence: p.fence}
	if p.last != nil && p.last.link.Context().Err() != nil {
		g.Link = p.last.number
	}
	return g
}

// adopt makes c the control link, unless there is one already. Both sides may
// dial at once, so the one with the lower ID decides, by sending the link's
// number, or 0.
func (p *peer) adopt(ctx context.Context, c *link.Conn, ours, theirs *greeting) error {
	a := p.agent
	var number uint64
	leads := slices.Compare(a.id.ID[:], c.Peer[:]) < 0
	if !leads {
		if err := c.During(ctx, func() error { return c.Receive(&number) }); err != nil {
			return err
		}
	}
	p.adopting.Lock()
	defer p.adopting.Unlock()
	p.mu.Lock()
	last := p.last
	p.mu.Unlock()
	if leads {
		if last == nil || last.link.Context().Err() != nil || theirs.Link == last.number {
			number = a.links.Add(1)
		}
		if err := c.During(ctx, func() error { return c.Send(number) }); err != nil {
			return err
		}
	}
	if number == 0 || last != nil && number <= last.number {
		c.Close()
		return errOtherLink
	}
	p.install(link.New(c), number, ours, theirs)
	return nil
}
