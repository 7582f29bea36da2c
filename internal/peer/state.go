package peer

import (
	"context"
	"errors"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

// state is where a peer's control link stands. This file has every transition, and all of it needs the peer's lock.
type state uint8

const (
	idle      state = iota // there is no link, and nothing needs one
	dialing                // Peer.attempt is under way
	waiting                // Peer.pause ends in the next attempt
	connected              // Peer.session is up
	draining               // Peer.session is down, and its requests are ending
	gone                   // there will never be a link again
)

// enter leaves the present state, and frees what belonged to it.
func (p *Peer) enter(next state) {
	switch p.state {
	case dialing:
		// One whose Hello is on its way runs on, since the peer may adopt that connection.
		if !p.attempt.greeting {
			p.attempt.cancel()
		}
		p.attempt = nil
	case waiting:
		p.pause.Stop()
		p.pause = nil
	case draining:
		p.session = nil
	}
	p.state = next
	p.changed.Broadcast()
}

// dial starts an attempt. The peer has no link.
func (p *Peer) dial() {
	t, a := p.table, new(attempt)
	ctx, cancel := context.WithTimeoutCause(t.ctx, t.Timeout, errNoAnswer)
	p.enter(dialing)
	if p.attempt, a.cancel = a, cancel; !t.background.Go(func() { p.try(ctx, a) }) {
		p.enter(idle)
	}
}

// attemptFailed ends the attempt that is under way.
func (p *Peer) attemptFailed(err error) {
	p.attempt.err = err
	p.noteFailure(err)
	p.enter(idle)
	if restarted := errors.Is(err, link.ErrRestarted); restarted || p.table.closing.Load() && link.Refused(err) {
		p.hadLink = false
		p.giveUpAll(err)
	}
	p.schedule()
}

func (p *Peer) noteFailure(err error) {
	if p.failure == nil {
		p.downSince = time.Now()
	}
	p.failure = err
	p.failures++
}

// retarget follows a change in how the peer can be dialled.
func (p *Peer) retarget() {
	switch p.state {
	case idle:
		p.schedule()
	case waiting, dialing:
		p.dial()
	}
}

// schedule leaves idle if there is a reason to make a link unasked: notifications
// to deliver, or a peer that had one and may not be able to dial us.
func (p *Peer) schedule() {
	unconfirmed, _ := p.box.Unconfirmed()
	if unconfirmed > 0 {
		p.startDeadline()
	}
	if unconfirmed == 0 && (!p.hadLink || p.table.closing.Load()) || p.target.Load() == nil || p.table.ctx.Err() != nil {
		return
	}
	p.enter(waiting)
	p.after(&p.pause, p.backoff(unconfirmed > 0), func() {
		if p.target.Load() == nil {
			p.enter(idle)
		} else {
			p.dial()
		}
	})
}

// after sets a timer that calls f with the lock held, unless *timer has been changed by then.
func (p *Peer) after(timer **time.Timer, d time.Duration, f func()) {
	var mine *time.Timer
	mine = p.table.Clock(d, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if *timer == mine {
			f()
		}
	})
	*timer = mine
}

// backoff is the pause before the next attempt. It is short while the outage is
// new or notifications wait. Later it grows with the number of peers that are
// away, so that together they cost about ten attempts a second at most.
func (p *Peer) backoff(urgent bool) time.Duration {
	t, down := p.table, time.Since(p.downSince)
	switch {
	case p.failures <= 1:
		return 0
	case urgent || down < t.Timeout:
		return min(5*time.Millisecond<<min(p.failures, 8), time.Second, t.Timeout/8)
	}
	return max(min(t.Timeout/4, 2*time.Second), min(down/8, time.Duration(t.away.Load())*100*time.Millisecond))
}

// adopt makes a connection the link, unless a later one has been.
func (p *Peer) adopt(h *handshake) bool {
	if h.theirs.Number <= p.hello || p.gone != nil {
		h.drop()
		return false
	}
	p.hello = h.theirs.Number
	if p.session == nil {
		return p.install(h)
	}
	// The peer greets only when it has no link, so ours is dead.
	p.session.link.Fail(errors.New("it has made a new connection"))
	p.next.drop()
	p.next = h
	return true
}

func (p *Peer) install(h *handshake) bool {
	t := p.table
	if t.ctx.Err() != nil || !t.background.Enter() {
		h.drop()
		return false
	}
	p.enter(connected)
	p.stopDeadline()
	p.failure, p.hadLink, p.session = nil, !p.IsSelf(), p.newSession(h)
	p.seen, p.fencedAt = max(p.seen, h.clock.Now), max(p.fencedAt, h.clock.Fence)
	s := p.session
	if !p.IsSelf() {
		t.Inbox.Alert(p.Card.Name, nil)
		t.Events.Add(xfer.Event{Peer: p.Card.Name, Kind: xfer.PeerUp})
	}
	p.reportLost(p.box.Attach(s.link, h.theirs.Mailbox), xfer.Errorf(xfer.ErrPeerDown, "it forgot this agent during an outage"))
	s.link.Start(s, t.Timeout, max(h.theirs.Timeout, MinTimeout), t.Clock)
	go func() {
		defer t.background.Leave()
		t.review(p)
		s.run()
	}()
	return true
}

// linkDown starts the draining of the session.
func (p *Peer) linkDown(cause error) {
	// Links that keep breaking are remade after a short pause, and one that lasted at once.
	if p.failures = min(p.failures, 3); time.Since(p.session.began) > time.Second {
		p.failures = 0
	}
	if p.enter(draining); isFinal(cause) {
		p.gone = cause
	}
	if !errors.Is(cause, xfer.ErrClosed) {
		p.noteFailure(cause)
	}
}

// drained follows the end of all that used the session.
func (p *Peer) drained(cause error) {
	next := p.next
	p.next = nil
	if p.enter(idle); p.table.ctx.Err() == nil {
		p.reportDown(cause)
	}
	switch {
	case p.gone != nil:
		next.drop()
		p.end(p.gone)
		if p.wasLoaded { // for a while, requests can still be made, and fail when they are posted
			p.after(&p.deadline, p.table.Timeout, func() { p.table.background.Go(func() { p.invalidate(cause) }) })
		}
	case next == nil || !p.install(next):
		p.schedule()
	}
}

// end makes the peer gone. If it has a link, that goes down first.
func (p *Peer) end(cause error) {
	if p.gone == nil {
		p.gone = cause
	}
	if p.session != nil {
		p.session.link.Fail(cause)
		return
	}
	p.enter(gone)
	p.stopDeadline()
	p.giveUpAll(p.gone)
}
