package staging

import (
	"container/list"
	"context"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/spin"
)

// Direction says what a buffer is for.
type Direction int

// Each direction has its own buffers. A sender may hold one until the receiver
// reads, so senders that took them all would deadlock with each other's receivers.
const (
	Sending Direction = iota
	Receiving
)

// A lane holds a buffer for as long as the network takes over a chunk, which for
// a dead peer is the whole timeout. Two rules keep that from delaying other peers.
// A peer may hold no more buffers than remain free, which leaves some for the
// next. And if stalled peers have taken them all regardless, a peer that holds
// none gets one beyond the limit.
const (
	stalledAfter = 250 * time.Millisecond
	// recheck is how often a waiting lane looks for a stall.
	recheck = 50 * time.Millisecond
)

// Quota is one peer's use of a pool's buffers. The pool's lock guards it.
type Quota struct {
	pool *Pool
	held [2]int
}

// Loan is a buffer of BufferSize bytes.
type Loan struct {
	Region *backend.Region
	quota  *Quota
	dir    Direction
	index  int // in ledger.loans
	since  time.Duration
}

// ledger is the state of one direction.
type ledger struct {
	loans   []*Loan
	waiters list.List // of *waiter, oldest first
}

type waiter struct {
	quota   *Quota
	granted chan *Loan
}

// NewQuota opens an account for a peer.
func (p *Pool) NewQuota() *Quota { return &Quota{pool: p} }

// Borrow waits for a buffer, and calls waiting now and then while it does.
func (q *Quota) Borrow(ctx context.Context, dir Direction, waiting func()) (loan *Loan, err error) {
	p, l := q.pool, &q.pool.ledgers[dir]
	p.mu.Lock()
	if l.waiters.Len() == 0 && q.held[dir] < p.capacity-len(l.loans) {
		loan = p.lend(q, dir)
		p.mu.Unlock()
	} else if loan, err = q.await(ctx, dir, waiting); err != nil {
		return nil, err
	}
	if loan.Region == nil {
		if loan.Region, err = NewBuffer(BufferSize); err != nil {
			loan.Return()
			return nil, err
		}
	}
	return loan, nil
}

// await joins the waiters. It releases the pool's lock.
func (q *Quota) await(ctx context.Context, dir Direction, waiting func()) (*Loan, error) {
	p, w := q.pool, &waiter{q, make(chan *Loan, 1)}
	place := p.ledgers[dir].waiters.PushBack(w)
	p.serve(dir)
	p.mu.Unlock()
	ticker := time.NewTicker(recheck)
	defer ticker.Stop()
	for {
		select {
		case loan := <-w.granted:
			return loan, nil
		case <-ticker.C:
			waiting()
			p.mu.Lock()
			if p.ledgers[dir].waiters.Front() == place { // one looks for all
				p.serve(dir)
			}
			p.mu.Unlock()
		case <-ctx.Done():
			p.mu.Lock()
			p.ledgers[dir].waiters.Remove(place)
			p.mu.Unlock()
			if len(w.granted) > 0 {
				(<-w.granted).Return()
			}
			return nil, context.Cause(ctx)
		}
	}
}

// serve lends to the waiters that the rules allow, oldest first.
func (p *Pool) serve(dir Direction) {
	l := &p.ledgers[dir]
	if l.waiters.Len() == 0 {
		return
	}
	now := spin.Now()
	stalled := slices.ContainsFunc(l.loans, func(loan *Loan) bool { return now-loan.since > stalledAfter })
	for next := l.waiters.Front(); next != nil && (stalled || len(l.loans) < p.capacity); {
		place, w := next, next.Value.(*waiter)
		if next = next.Next(); w.quota.held[dir] < max(1, p.capacity-len(l.loans)) {
			l.waiters.Remove(place)
			w.granted <- p.lend(w.quota, dir)
		}
	}
}

func (p *Pool) lend(q *Quota, dir Direction) (loan *Loan) {
	if n := len(p.free); n > 0 {
		loan, p.free = p.free[n-1], p.free[:n-1]
	} else {
		loan = new(Loan)
	}
	l := &p.ledgers[dir]
	loan.quota, loan.dir, loan.index, loan.since = q, dir, len(l.loans), spin.Now()
	l.loans = append(l.loans, loan)
	q.held[dir]++
	return loan
}

// Return ends a loan.
func (loan *Loan) Return() {
	p, dir := loan.quota.pool, loan.dir
	p.mu.Lock()
	l := &p.ledgers[dir]
	last := l.loans[len(l.loans)-1]
	l.loans[loan.index], last.index, l.loans = last, loan.index, l.loans[:len(l.loans)-1]
	loan.quota.held[dir]--
	if loan.Region != nil {
		p.free = append(p.free, loan)
	}
	p.serve(dir)
	// Buffers beyond the limit go once the stall is over.
	var surplus []*Loan
	if keep := max(0, 2*p.capacity-len(p.ledgers[Sending].loans)-len(p.ledgers[Receiving].loans)); len(l.loans) < p.capacity && len(p.free) > keep {
		surplus, p.free = slices.Clone(p.free[keep:]), p.free[:keep]
	}
	p.mu.Unlock()
	for _, spare := range surplus {
		spare.Region.Release()
	}
}
