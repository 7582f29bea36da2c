package peer

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

const (
	// patience is the longest that Drain waits for notifications that make no progress.
	patience = 5 * time.Second
	// farewell is how long Close waits for peers to say that they have let go of our memory.
	farewell = 2 * time.Second
)

// Drain is the first half of closing. It refuses new work, ends all requests, and
// sends the remaining notifications for as long as they advance. Peers can still
// connect meanwhile, and are dialled.
func (t *Table) Drain() {
	t.closing.Store(true)
	var peers sync.WaitGroup
	for _, p := range t.all() {
		peers.Go(func() {
			tickets := p.collect(func(*Ticket) bool { return true })
			tickets.interrupt(xfer.ErrClosed)
			tickets.wait()
			p.flush()
		})
	}
	peers.Wait()
}

func (p *Peer) flush() {
	p.mu.Lock()
	p.changed.Broadcast() // for those who wait for a link
	unconfirmed, _ := p.box.Unconfirmed()
	if p.state == waiting && unconfirmed > 0 {
		p.dial()
	}
	p.mu.Unlock()
	// The short wait comes first, since the peer may be found dead during it.
	full := p.box.Flush(min(p.table.Timeout, comeback))
	p.mu.Lock()
	dead := p.presumedDead()
	p.mu.Unlock()
	if !dead && !full {
		p.box.Flush(min(p.table.Timeout, patience))
	}
}

// presumedDead reports whether the peer has probably ended, so that nobody waits for what we sent it. It needs the lock.
func (p *Peer) presumedDead() bool {
	// One that we cannot dial would have come back at once from a broken connection.
	broke := p.target.Load() == nil && p.failure != nil && !errors.Is(p.failure, xfer.ErrTimeout)
	return p.gone != nil || p.superseded || link.Refused(p.failure) || broke
}

// Close ends the links. No other call may be in progress, or follow. It reports the
// notifications that were not confirmed, and fails if one was for a peer that may be alive.
func (t *Table) Close() error {
	t.closing.Store(true)
	t.stop()
	defer time.AfterFunc(farewell, t.stopWaiting).Stop()
	defer t.stopWaiting()
	t.background.Shut()
	var lost []string
	for _, p := range t.all() {
		p.mu.Lock()
		p.giveUpAll(xfer.ErrClosed)
		if p.lostAtClose > 0 {
			lost = append(lost, fmt.Sprintf("%d to peer %q", p.lostAtClose, p.Card.Name))
		}
		p.end(xfer.ErrClosed)
		p.mu.Unlock()
	}
	t.logging.Shut()
	t.Inbox.Close(xfer.ErrClosed)
	t.Events.Close()
	if slices.Sort(lost); len(lost) > 0 {
		return fmt.Errorf("notifications were not confirmed, %s: %w", strings.Join(lost, ", "), xfer.ErrUnconfirmed)
	}
	return nil
}
