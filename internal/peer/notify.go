package peer

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/mail"
	"github.com/ferryxfer/ferry/internal/wait"
	"github.com/ferryxfer/ferry/xfer"
)

// Notify queues a copy of msg, whatever is queued already. It is for a request's notification, which was admitted with it.
func (p *Peer) Notify(msg []byte) {
	if !p.box.Put(msg) {
		p.needLink()
	}
}

// Backlogged reports whether the peer has stopped taking notifications.
func (p *Peer) Backlogged() bool { return p.box.Refusing() }

// TryNotify queues a copy of msg, unless too many earlier ones are unconfirmed.
func (p *Peer) TryNotify(msg []byte) (queued bool, err error) {
	if err := p.Err(); err != nil {
		return false, err
	}
	queued, linked := p.box.Offer(msg)
	if !linked {
		p.needLink()
	}
	return queued, nil
}

// AwaitRoom waits, for as long as wait.Bounded allows, for TryNotify to be worth calling again.
func (p *Peer) AwaitRoom(ctx, closing context.Context) error {
	ctx, cancel := wait.Bounded(ctx, closing, p.table.Timeout)
	defer cancel()
	err := p.box.AwaitRoom(ctx)
	if errors.Is(err, mail.ErrFull) {
		return xfer.ErrBacklog
	}
	return err
}

// needLink follows a notification that found none.
func (p *Peer) needLink() {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch p.state {
	case gone:
		p.giveUpAll(p.gone)
	case idle, waiting, dialing:
		// With a deadline running, the attempts are frequent already.
		if first := p.startDeadline(); first && p.state != dialing && p.target.Load() != nil {
			p.dial()
		}
	}
}

// startDeadline gives the notifications that are queued now one timeout to find a
// link, unless earlier ones are waiting. Like the rest of this file, it needs the lock.
func (p *Peer) startDeadline() (started bool) {
	unconfirmed, mark := p.box.Unconfirmed()
	if p.deadline != nil || unconfirmed == 0 {
		return false
	}
	p.after(&p.deadline, p.table.Timeout, func() {
		p.deadline = nil
		cause := p.failure
		if cause == nil {
			cause = xfer.Errorf(xfer.ErrPeerDown, "%w: no link for %v%s", xfer.ErrTimeout, p.table.Timeout, advice)
		}
		p.giveUp(mark, cause)
		p.startDeadline()
	})
	return true
}

func (p *Peer) stopDeadline() {
	if p.deadline != nil {
		p.deadline.Stop()
		p.deadline = nil
	}
}

func (p *Peer) giveUpAll(cause error) { p.giveUp(math.MaxUint64, cause) }

// giveUp drops the unconfirmed notifications before a mark, and says so. There must be no link.
func (p *Peer) giveUp(mark uint64, cause error) {
	n := p.box.GiveUp(mark)
	if p.reportLost(n, cause); n > 0 && !isFinal(cause) { // a peer's end is reported already
		p.alertAfter(0, &xfer.Error{Op: "notify", Peer: p.Card.Name, Err: cause})
	}
	if p.table.closing.Load() && !p.presumedDead() {
		p.lostAtClose += n
	}
}

func (p *Peer) reportLost(n int, cause error) {
	if n == 0 {
		return
	}
	t, err := p.table, &xfer.Error{Op: "notify", Peer: p.Card.Name, Err: cause}
	t.Events.Add(xfer.Event{Peer: p.Card.Name, Kind: xfer.NotifsLost, Err: err, Orderly: errors.Is(cause, link.ErrLeft), Count: n})
	t.logging.Go(func() {
		t.Log.Warn("ferry: notifications were not confirmed", "peer", p.Card.Name, "count", n, "error", err)
	})
}

// comeback is how long a broken connection has to come back before it is taken for the peer's end.
const comeback = 500 * time.Millisecond

func (p *Peer) reportDown(cause error) {
	if p.IsSelf() {
		return
	}
	err := &xfer.Error{Op: "connection", Peer: p.Card.Name, Err: cause}
	p.table.Events.Add(xfer.Event{Peer: p.Card.Name, Kind: xfer.PeerDown, Err: err, Orderly: errors.Is(cause, link.ErrLeft)})
	switch {
	case errors.Is(cause, link.ErrLeft): // an orderly exit is no news to those who wait
	case errors.Is(cause, link.ErrExited) || errors.Is(cause, link.ErrSilent):
		p.alertAfter(0, err)
	default:
		p.alertAfter(comeback, err)
	}
}

// alertAfter makes a wait for notifications return err, unless a run of the peer's name is connected within d.
func (p *Peer) alertAfter(d time.Duration, err error) {
	t, hello := p.table, p.hello
	t.background.Go(func() {
		select {
		case <-time.After(d):
		case <-t.ctx.Done():
			return
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		named := cmp.Or(t.passName(p.Card.Name), p)
		// A new link withdraws the alert under this lock, which orders the two.
		named.mu.Lock()
		defer named.mu.Unlock()
		if named.state != connected && (named != p || p.hello == hello) {
			t.Inbox.Alert(p.Card.Name, err)
		}
	})
}
