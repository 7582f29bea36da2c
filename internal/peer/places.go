package peer

import (
	"context"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/xfer"
)

// standing decides how long the table keeps a peer. From here a dead peer and
// one that is cut off look alike, and the second must work again however long
// the outage. So each is kept until its place is needed.
type standing uint8

const (
	// presumedDead has exited, refuses connections, or cannot be dialled. The oldest make way past maxDead.
	presumedDead standing = iota
	// absent has lost its link or does not answer. The oldest makes way when the table is full.
	absent
	// untried has had its metadata loaded, and no more. When the table fills up, it is probed.
	untried
	// present has a link, or is claimed.
	present
	// unused has nothing worth keeping.
	unused
)

const maxDead = 1024

var errForgotten = xfer.Errorf(xfer.ErrPeerDown, "it was out of reach, and has made way for other peers, so its metadata is %w", xfer.ErrStale)

// classify needs the peer's lock.
func (p *Peer) classify() standing {
	unconfirmed, _ := p.box.Unconfirmed()
	loaded := p.target.Load() != nil
	switch {
	case p.claims > 0 || p.state == connected || p.state == draining:
		return present
	case p.superseded || p.gone != nil && !p.wasLoaded || p.gone == nil && !loaded && !p.hadLink && unconfirmed == 0:
		return unused
	case !loaded || p.gone != nil || link.Refused(p.failure) && time.Since(p.downSince) >= p.table.Timeout:
		return presumedDead
	case p.failure != nil:
		return absent
	}
	return untried
}

// review moves a peer whose state has changed to the right queue, or forgets it.
func (t *Table) review(p *Peer) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.reviewLocked(p)
}

func (t *Table) reviewLocked(p *Peer) {
	if t.byID[p.Card.Incarnation] != p {
		return
	}
	t.passName(p.Card.Name)
	p.mu.Lock()
	standing := p.classify()
	p.mu.Unlock()
	if standing == unused {
		t.forget(p, errInvalidated)
	} else if t.enqueue(p, standing); t.queues[presumedDead].Len() > maxDead {
		t.forget(t.queues[presumedDead].Front().Value.(*Peer), errForgotten)
	}
}

func (t *Table) enqueue(p *Peer, s standing) {
	if p.standing == s {
		return
	}
	if p.standing < present {
		t.queues[p.standing].Remove(p.place)
	}
	if p.standing = s; s < present {
		p.place = t.queues[s].PushBack(p)
	}
	t.away.Store(int64(t.queues[presumedDead].Len() + t.queues[absent].Len()))
}

func (t *Table) forget(p *Peer, cause error) {
	t.enqueue(p, unused)
	delete(t.byID, p.Card.Incarnation)
	r := t.byName[p.Card.Name]
	if r.all = slices.DeleteFunc(r.all, func(other *Peer) bool { return other == p }); len(r.all) == 0 {
		delete(t.byName, p.Card.Name)
	} else if r.named == p {
		r.named = nil
		t.passName(p.Card.Name)
	}
	t.Stats.Release(p.Account)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.superseded {
		cause = errRestarted
	}
	p.end(cause)
	t.background.Go(func() { p.invalidate(cause) })
}

// makeRoom finds a place for one more peer.
func (t *Table) makeRoom() error {
	if len(t.byID) > xfer.MaxPeers/2 {
		t.probe()
		t.probe()
	}
	for s := presumedDead; len(t.byID) > xfer.MaxPeers; { // one is the agent itself
		if s == untried {
			return xfer.Errorf(xfer.ErrLimit, "an agent has at most %d peers", xfer.MaxPeers)
		} else if oldest := t.queues[s].Front(); oldest == nil {
			s++
		} else if p := oldest.Value.(*Peer); p.status().connected { // its review is on its way
			t.enqueue(p, present)
		} else {
			t.forget(p, errForgotten)
		}
	}
	return nil
}

// probe finds out whether the next untried peer is there, without making a link.
func (t *Table) probe() {
	oldest := t.queues[untried].Front()
	if oldest == nil {
		return
	}
	t.queues[untried].MoveToBack(oldest)
	p := oldest.Value.(*Peer)
	target := p.target.Load()
	if target == nil || target.Socket == "" && len(target.Addrs) == 0 || time.Since(p.probed) < t.Timeout {
		return
	}
	p.probed = time.Now()
	t.background.Go(func() {
		ctx, cancel := context.WithTimeout(t.ctx, t.Timeout)
		defer cancel()
		c, err := t.Network.Dial(ctx, target)
		if err == nil {
			c.Drop()
			return
		}
		p.mu.Lock()
		if p.state == idle {
			p.noteFailure(p.explain(ctx, err))
		}
		p.mu.Unlock()
		t.review(p)
	})
}
