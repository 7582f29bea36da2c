// Package group adds ranks to the agent: tagged Send and Recv that never block,
// a few collectives, and symmetric memory.
//
// A failure anywhere, such as a size mismatch, a dead rank or a wait that
// expires, ends the whole group: every operation of every member fails with a
// *RankError. A peer may still write to a receive buffer of a failed group until
// the buffer is deregistered or the group is closed.
package group

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/xfer"
)

// Group is one member. Its methods are safe from any goroutine, but every member
// must call the collective ones in the same order.
type Group struct {
	agent   *agent.Agent
	rank    int
	names   []string
	ranks   map[string]int
	timeout time.Duration

	// readMu is held by whoever reads the agent's notifications, and is taken before mu.
	readMu    sync.Mutex
	polled    atomic.Bool // a waiter has polled since the background goroutine last looked
	interrupt atomic.Pointer[context.CancelFunc]
	wake      chan struct{}
	ctx       context.Context
	stop      context.CancelFunc
	running   sync.WaitGroup

	senders     sync.WaitGroup // the flushQueue goroutines
	bufferUsers sync.WaitGroup // the sum of every Buffer's users

	// mu guards the rest. Send and Recv take it, so its holder must never wait: not
	// for a peer, for room to send, or for a request to end.
	mu        sync.Mutex
	queues    map[key]*queue
	posted    map[uint64]*Op // receives that have been offered, and sends that wait for metadata
	inFlight  []*Op          // sends whose request is in progress
	unwatched bool           // waiters are polling inFlight, so no goroutine has to
	lastID    uint64
	peers     []peerState
	failure   error
	closed    bool
	unsent    error // why the first send queue was dropped
	buffers   map[*Buffer]struct{}
}

type peerState struct {
	left      bool
	pending   []byte   // the start of a long offer
	sendQueue [][]byte // messages for which the agent had no room, oldest first
}

// RankError is the failure of a group, and the rank that caused it.
type RankError struct {
	Rank int
	Err  error // it wraps one of package xfer's sentinels
}

func (e *RankError) Error() string { return fmt.Sprintf("group: rank %d: %v", e.Rank, e.Err) }
func (e *RankError) Unwrap() error { return e.Err }

// Rank is this member's number.
func (g *Group) Rank() int { return g.rank }

// Size is the number of members.
func (g *Group) Size() int { return len(g.names) }

// Agent registers the memory to send and receive, and can make one-sided
// transfers. Its notifications and events belong to the group.
func (g *Group) Agent() *agent.Agent { return g.agent }

// Name is that of a rank's agent.
func (g *Group) Name(rank int) string { return g.names[rank] }

// failureGrace is how long Close lets a failed group's queued messages leave.
const failureGrace = 2 * time.Second

// Close leaves the group, and frees the agent and all symmetric memory. It fails
// the group only for those who have operations with this member outstanding.
//
// It first waits, for Config.Timeout at most, until queued signals have been sent,
// and reports any that were not.
//
// If it fails with ErrHeld, the memory stays mapped. Either a peer can still touch
// it, as in Agent.Close, or a kernel has yet to end: then call again.
func (g *Group) Close() error {
	g.mu.Lock()
	healthy, grace := g.failure == nil, min(failureGrace, g.timeout)
	if healthy {
		g.end(&RankError{g.rank, xfer.ErrClosed})
		grace = g.timeout
	}
	g.closed = true
	g.mu.Unlock()
	waitAtMost(&g.senders, grace) // closing the agent ends those that are left
	g.stop()
	g.running.Wait()
	if !waitAtMost(&g.bufferUsers, max(failureGrace, g.timeout)) {
		return &RankError{g.rank, xfer.Errorf(xfer.ErrHeld, "by a call on symmetric memory that has not returned")}
	}
	err := g.agent.Close()
	g.senders.Wait()

	g.mu.Lock()
	buffers, unsent := g.buffers, g.unsent
	g.buffers = nil
	g.mu.Unlock()
	if !errors.Is(err, xfer.ErrHeld) {
		for b := range buffers {
			b.unmapPeers()
		}
	}
	if healthy && unsent != nil {
		return errors.Join(err, unsent)
	}
	return err
}

func waitAtMost(wg *sync.WaitGroup, d time.Duration) (finished bool) {
	done := make(chan struct{})
	go func() {
		wg.Wait()
		close(done)
	}()
	select {
	case <-done:
		return true
	case <-time.After(d):
		return false
	}
}

// fail ends the group here and everywhere. It needs g.mu.
func (g *Group) fail(rank int, err error) {
	if g.failure == nil {
		g.sendToAll(control{Failure: newFailure(rank, err)}.encode())
		g.end(&RankError{rank, err})
	}
}

// abort is fail, with the lock taken. It returns the group's first failure.
func (g *Group) abort(rank int, err error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.fail(rank, err)
	return g.failure
}

// end fails every operation. A send in progress ends later, once its request has
// stopped reading the memory. It needs g.mu.
func (g *Group) end(failure error) {
	g.failure = failure
	for _, op := range g.inFlight {
		g.running.Go(func() {
			_ = g.agent.ReleaseXferReq(op.request) // bytes may still land at the receiver, as the package documents
			op.end(failure)
		})
	}
	for op := range g.waiting {
		op.end(failure)
	}
	g.inFlight, g.queues, g.posted = nil, nil, nil
}

// waiting yields the operations that depend on a message.
func (g *Group) waiting(yield func(*Op) bool) {
	for _, op := range g.posted {
		if !yield(op) {
			return
		}
	}
	for _, q := range g.queues {
		for _, op := range q.ops {
			if !yield(op) {
				return
			}
		}
	}
}
