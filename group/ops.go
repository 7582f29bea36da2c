package group

import (
	"errors"
	"sync/atomic"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Op is a send or a receive. Its memory is in use until it ends.
type Op struct {
	group *Group
	key
	data memreg.Runs
	size uint64

	// The group's lock guards these, until the operation has ended.
	offer            offer
	request          *agent.Request
	askedForMetadata bool
	watched          bool // a goroutine waits for request
	payload          []byte
	err              error

	ended atomic.Bool
	done  chan struct{}
}

// key is what operations and messages are matched by, each in the order of their posting.
type key struct {
	rank, tag int
	signal    bool
}

// queue has operations that wait for a message, or else the bodies of messages that came first.
type queue struct {
	ops    []*Op
	bodies [][]byte
}

// Done is closed when the operation has ended. Wait then returns at once.
func (op *Op) Done() <-chan struct{} { return op.done }

func (op *Op) end(err error) {
	op.err = err
	op.ended.Store(true)
	close(op.done)
}

// The tags below zero are the group's own.
const (
	tagCollective = -1 - iota
	tagSignal
)

// Send starts sending registered memory to a rank, and returns at once. It meets the
// rank's next Recv with that tag, which must not be negative. The two may differ in
// kind and shape, but not in size. The bytes go straight into the receiver's memory.
func (g *Group) Send(rank, tag int, data memreg.List) *Op {
	return g.SendStrided(rank, tag, runsOf(data))
}

// Recv starts receiving into registered memory, and returns at once.
func (g *Group) Recv(rank, tag int, into memreg.List) *Op {
	return g.RecvStrided(rank, tag, runsOf(into))
}

// SendStrided is Send for a face of an array, which goes as one request.
func (g *Group) SendStrided(rank, tag int, data memreg.Runs) *Op {
	return g.start(key{rank: rank, tag: tag}, 0, data, g.matchOp)
}

// RecvStrided is Recv for a face of an array.
func (g *Group) RecvStrided(rank, tag int, into memreg.Runs) *Op {
	return g.start(key{rank: rank, tag: tag}, 0, into, g.sendOffer)
}

// start checks an operation and begins it. One that is wrong fails alone.
func (g *Group) start(k key, minTag int, data memreg.Runs, begin func(*Op)) *Op {
	op := &Op{group: g, key: k, data: data, done: make(chan struct{})}
	var err error
	if k.rank < 0 || k.rank >= g.Size() || k.tag < minTag {
		err = xfer.Errorf(xfer.ErrInvalid, "rank %d and tag %d, in a group of %d", k.rank, k.tag, g.Size())
	} else if op.size, err = sizeOf(data); err == nil && len(data.Runs) > 0 {
		op.data.Runs = append([]memreg.Run(nil), data.Runs...)
		_, err = g.agent.PrepStridedDlist(agent.Local, data)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.failure != nil:
		op.end(g.failure)
	case err != nil:
		op.end(&RankError{g.rank, err})
	default:
		if begin(op); g.peers[k.rank].left {
			g.failIfWaitingFor(k.rank)
		}
	}
	return op
}

// addPosted returns a new ID, by which a later message refers to op. It needs g.mu, as do all that follow.
func (g *Group) addPosted(op *Op) uint64 {
	g.lastID++
	g.posted[g.lastID] = op
	return g.lastID
}

// sendOffer tells the sender where to write.
func (g *Group) sendOffer(op *Op) {
	body := offer{g.addPosted(op), op.data}.appendTo(nil)
	for most := xfer.MaxNotif - headerSize; len(body) > most; body = body[most:] {
		g.sendMessage(op.rank, append(header(msgMore, 0, most), body[:most]...))
	}
	g.sendMessage(op.rank, append(header(msgOffer, uint64(op.tag), len(body)), body...))
}

// matchOp pairs an operation with the oldest message of its key, or queues it.
func (g *Group) matchOp(op *Op) { g.match(op.key, func(q *queue) { q.ops = append(q.ops, op) }) }

// matchMessage pairs a message with the oldest operation of its key, or queues it.
func (g *Group) matchMessage(k key, body []byte) {
	g.match(k, func(q *queue) { q.bodies = append(q.bodies, body) })
}

func (g *Group) match(k key, add func(*queue)) {
	q := g.queues[k]
	if q == nil {
		q = new(queue)
		g.queues[k] = q
	}
	if add(q); len(q.ops) == 0 || len(q.bodies) == 0 {
		return
	}
	op, body := q.ops[0], q.bodies[0]
	if q.ops, q.bodies = q.ops[1:], q.bodies[1:]; len(q.ops)+len(q.bodies) == 0 {
		delete(g.queues, k)
	}
	if k.signal {
		op.payload = body
		op.end(nil)
		return
	}
	var size uint64
	var err error
	if op.offer, err = decodeOffer(body); err == nil {
		size, err = sizeOf(op.offer.Runs)
	}
	if err == nil && size != op.size {
		err = xfer.Errorf(xfer.ErrMismatch, "it receives %d bytes where rank %d sends %d", size, g.rank, op.size)
	}
	if err != nil {
		g.finishSend(op, err)
	} else {
		g.write(op)
	}
}

// write posts a send that has its offer.
func (g *Group) write(op *Op) {
	local, remote := pair(op.data, op.offer.Runs)
	var err error
	if op.request, err = g.agent.CreateXferReq(xfer.Write, local, remote, g.names[op.rank], xfer.WithNotif(header(msgLanded, op.offer.id, 0))); err == nil {
		err = g.agent.PostXferReq(op.request)
	}
	if err != nil {
		g.finishSend(op, err)
		return
	}
	op.watched, g.inFlight = false, append(g.inFlight, op)
	g.finishSends()
}

// finishSend ends a send. If it failed because the receiver's registration is not
// known here, it requests that metadata instead, once, and is retried with it.
func (g *Group) finishSend(op *Op, err error) {
	switch {
	case g.failure != nil:
		op.end(g.failure)
	case err == nil:
		op.end(nil)
	case !op.askedForMetadata && !errors.Is(err, xfer.ErrPeerDown) && (errors.Is(err, xfer.ErrNotRegistered) || errors.Is(err, xfer.ErrStale)):
		op.askedForMetadata = true
		g.sendMessage(op.rank, control{MetadataFor: op.offer.id, Retry: g.addPosted(op)}.encode())
	default:
		g.fail(op.rank, err)
		op.end(g.failure)
	}
}
