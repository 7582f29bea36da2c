package agent

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

// pursue tries to restore the link in the background, for the sake of queued
// notifications and of a peer that cannot dial us.
func (p *peer) pursue() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.pursuing && p.session == nil && p.agent.ctx.Err() == nil {
		p.pursuing = true
		p.agent.background.Go(p.reconnect)
	}
}

// reconnect gives up on queued notifications after the timeout. It goes on
// dialling, rarely, a peer that was once up and has not refused.
func (p *peer) reconnect() {
	a := p.agent
	defer a.peers.dropIfUnused(p)
	began := time.Now()
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, a.config.Timeout) {
		s, err := p.connect(a.ctx)
		if err == nil {
			s.users.Leave()
		}
		late := time.Since(began) >= a.config.Timeout
		p.mu.Lock()
		hopeless := p.goneLocked() != nil || errors.Is(err, xfer.ErrStale) ||
			late && (p.last == nil || errors.Is(err, errNoContact) || errors.Is(err, syscall.ECONNREFUSED))
		done := p.session != nil || hopeless
		p.pursuing = !done
		p.mu.Unlock()
		if err != nil && (late || hopeless) {
			p.giveUp(err)
		}
		if done {
			return
		}
		if !late {
			pause = min(pause, time.Second, a.config.Timeout/8)
		}
		ctx, cancel := context.WithTimeout(a.ctx, pause)
		_ = p.awaitLink(ctx) // either way, look again
		cancel()
	}
}

// giveUp drops the notifications that the peer never confirmed, and says so.
func (p *peer) giveUp(cause error) {
	a := p.agent
	if a.ctx.Err() != nil {
		return // Close reports them
	}
	if n := p.box.GiveUp(); n > 0 {
		cause = wrap("notify", p.card.Name, cause)
		a.events.add(xfer.Event{Peer: p.card.Name, Kind: xfer.NotifsLost, Err: cause, Orderly: errors.Is(cause, link.ErrLeft), Count: n})
		a.config.Logger.Warn("ferry: notifications were not confirmed", "peer", p.card.Name, "count", n, "error", cause)
		if !errors.Is(cause, link.ErrLeft) && !errors.Is(cause, link.ErrExited) { // those are reported already
			p.alert(cause)
		}
	}
}
