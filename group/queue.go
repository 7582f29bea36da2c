package group

import "fmt"

// sendMessage sends msg to a rank without waiting, or fails the group. It needs
// g.mu, and msg must not change afterwards.
func (g *Group) sendMessage(rank int, msg []byte) {
	if err := g.sendOrQueue(rank, msg); err != nil {
		g.fail(rank, err)
	}
}

// sendToAll ignores errors, which mean that the rank is down or has never joined. It needs g.mu.
func (g *Group) sendToAll(msg []byte) {
	for rank := range g.names {
		if rank != g.rank {
			_ = g.sendOrQueue(rank, msg)
		}
	}
}

// announce is sendToAll for a caller that does not hold g.mu.
func (g *Group) announce(c control) {
	msg := c.encode()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.sendToAll(msg)
}

// sendOrQueue hands msg to the agent if that has room and no earlier message is
// queued for the rank. Otherwise it queues msg for a goroutine, which may wait.
func (g *Group) sendOrQueue(rank int, msg []byte) error {
	if g.failure != nil {
		return g.failure
	}
	p := &g.peers[rank]
	if len(p.sendQueue) == 0 {
		if sent, err := g.agent.TryGenNotif(g.names[rank], msg); sent || err != nil {
			return err
		}
		g.senders.Go(func() { g.flushQueue(rank) })
	}
	p.sendQueue = append(p.sendQueue, msg)
	return nil
}

// flushQueue runs for as long as a rank's queue is not empty. A message stays in
// the queue until the agent has it, so that no later one can overtake it.
func (g *Group) flushQueue(rank int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := &g.peers[rank]
	for len(p.sendQueue) > 0 {
		msg := p.sendQueue[0]
		g.mu.Unlock()
		err := g.agent.GenNotif(g.names[rank], msg)
		g.mu.Lock()
		if err != nil {
			if g.unsent == nil {
				g.unsent = &RankError{rank, fmt.Errorf("%d messages were not sent to it: %w", len(p.sendQueue), err)}
			}
			g.fail(rank, err)
			break
		}
		p.sendQueue[0], p.sendQueue = nil, p.sendQueue[1:]
	}
	p.sendQueue = nil
}
