package peer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/xfer"
)

// A link starts with one Hello each way. If both agents dial at once, the one
// with the lower ID refuses the other's Hello while its own is unanswered. Neither
// greets while it has a link or is accepting one, so a Hello that is newer than
// the present link always replaces it, and an older one is refused.

// attempt is one try at making a link, which all who need one share. The peer's lock guards it.
type attempt struct {
	cancel   context.CancelFunc
	greeting bool // our Hello is unanswered
	err      error
}

// handshake is a connection on which both sides have said Hello.
type handshake struct {
	link         *link.Link // not yet started
	ours, theirs *proto.Hello
	clock        proto.Clock // theirs
}

func (h *handshake) drop() {
	if h != nil {
		h.link.Discard()
	}
}

var (
	errNoAnswer = errors.New("no answer")
	errCrossed  = &proto.Refusal{Code: proto.Crossed, Text: "it is making the link itself"}
)

// crossedPause is how long an attempt gives the peer's own to succeed, before it dials again.
const crossedPause = 50 * time.Millisecond

// try runs an attempt to its end.
func (p *Peer) try(ctx context.Context, a *attempt) {
	defer a.cancel()
	err := p.greet(ctx, a)
	for proto.HasCode(err, proto.Crossed) && ctx.Err() == nil {
		select {
		case <-time.After(crossedPause):
			err = p.greet(ctx, a)
		case <-ctx.Done():
		}
	}
	p.mu.Lock()
	current := p.attempt == a
	if current {
		p.attemptFailed(p.explain(ctx, err))
	}
	p.mu.Unlock()
	if current {
		p.table.review(p)
	}
}

// greet dials and says Hello. It returns nil if the attempt has been overtaken or has succeeded.
func (p *Peer) greet(ctx context.Context, a *attempt) error {
	target := p.target.Load()
	if p.IsSelf() {
		return p.greetSelf()
	} else if target == nil {
		return errNoTarget
	}
	c, err := p.table.Network.Dial(ctx, target)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// retry is what to return when this connection is not to be the link.
	retry := func(err error) error {
		if c.Drop(); p.attempt != a {
			return nil
		}
		return err
	}
	if p.attempt != a || p.accepting > 0 {
		return retry(errCrossed)
	}
	h := &handshake{ours: p.newHello()}
	a.greeting = true
	p.mu.Unlock()
	var reply *proto.Message
	if reply, err = proto.Exchange(ctx, c, p.stamp(proto.OpenLink.Request(h.ours)), proto.MaxHandshake); err == nil {
		h.theirs, err = proto.OpenLink.Result(reply)
	}
	p.mu.Lock()
	a.greeting = false
	p.changed.Broadcast()
	if err != nil {
		return retry(err)
	}
	if h.link, h.clock = link.New(c), reply.Clock; !p.adopt(h) {
		return retry(errCrossed)
	}
	return nil
}

func (p *Peer) greetSelf() error {
	l, err := link.Loopback()
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if hello := p.newHello(); !p.adopt(&handshake{link: l, ours: hello, theirs: hello}) {
		return xfer.ErrClosed
	}
	return nil
}

func (p *Peer) newHello() *proto.Hello {
	t := p.table
	hello := &proto.Hello{Card: *t.Card, Timeout: t.Timeout, Number: t.hellos.Add(1), Mailbox: p.box.ID}
	if t.Plaintext {
		hello.Features = append(hello.Features, proto.Plaintext)
	}
	return hello
}

const advice = " (if it is running, check firewalls, and its FERRY_LISTEN and FERRY_ADVERTISE)"

// explain turns the failure of an attempt under ctx into the error that its users get.
func (p *Peer) explain(ctx context.Context, err error) error {
	_, refused := errors.AsType[*proto.Refusal](err)
	switch {
	case p.table.ctx.Err() != nil:
		return xfer.ErrClosed
	case errors.Is(err, xfer.ErrPeerDown):
		return err
	case errors.Is(err, link.ErrRestarted):
		return fmt.Errorf("%w: %w: it has restarted, so load its new metadata: %w", xfer.ErrPeerDown, xfer.ErrStale, err)
	case ctx.Err() != nil:
		return fmt.Errorf("%w: %w after %v: %w%s", xfer.ErrPeerDown, xfer.ErrTimeout, p.table.Timeout, err, advice)
	case refused || errors.Is(err, proto.ErrVersion):
		return xfer.Errorf(xfer.ErrPeerDown, "%w", err)
	}
	return xfer.Errorf(xfer.ErrPeerDown, "%w%s", err, advice)
}

// Accept handles a connection that has shown our token, until ctx ends at the latest.
func (t *Table) Accept(ctx context.Context, c *link.Conn) {
	request, err := proto.Receive(ctx, c, proto.MaxHandshake)
	if err != nil {
		return
	}
	switch err := t.checkFiles(c); {
	case err != nil:
		proto.Answer(ctx, c, proto.Refuse(err))
	case request.Method == proto.OpenLink.ID:
		t.acceptLink(ctx, c, request)
	case request.Method == proto.OpenLane.ID:
		t.acceptLane(ctx, c, request)
	default:
		proto.Answer(ctx, c, proto.RefuseUnknown(request))
	}
}

// spareFiles are left for the application, and for telling callers why they are refused.
const spareFiles = 32

func (t *Table) checkFiles(c *link.Conn) error {
	left, limit := c.FilesLeft()
	if left >= min(spareFiles, limit/4) {
		return nil
	}
	err := fmt.Errorf("it is near its limit of %d open files; raise that with ulimit -n", limit)
	if now := time.Now().UnixNano(); now-t.shortage.Load() > int64(time.Minute) {
		t.shortage.Store(now)
		t.Log.Error("ferry: refusing connections", "error", err)
	}
	return err
}

func (t *Table) acceptLink(ctx context.Context, c *link.Conn, request *proto.Message) {
	var p *Peer
	h := &handshake{clock: request.Clock}
	reply := proto.OpenLink.Serve(request, func(theirs *proto.Hello) (_ *proto.Hello, err error) {
		if theirs.Card.Check() != nil || theirs.Card.Incarnation != c.Peer || c.Peer == t.Card.Incarnation {
			return nil, errors.New("the greeting does not match the certificate")
		}
		if p, err = t.claim(&theirs.Card, false); err == nil {
			h.theirs = theirs
			h.ours, err = p.answer(theirs)
		}
		return h.ours, err
	})
	if p != nil {
		defer t.unclaim(p)
		p.stamp(reply)
	}
	accepted := proto.Answer(ctx, c, reply)
	if h.ours == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.accepting--
	if p.changed.Broadcast(); accepted {
		h.link = link.New(c)
		p.adopt(h)
	}
}

// answer decides on the peer's Hello. If it returns ours, the caller lowers p.accepting.
func (p *Peer) answer(theirs *proto.Hello) (*proto.Hello, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	leads := slices.Compare(p.table.Card.Incarnation[:], p.Card.Incarnation[:]) < 0
	if theirs.Number <= p.hello || leads && p.state == dialing && p.attempt.greeting {
		return nil, errCrossed
	}
	p.accepting++
	return p.newHello(), nil
}
