package relay

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// server is the owner's end of a lane.
type server struct {
	peer    *backend.Peer
	pipe    *Pipe
	carrier Carrier
	packer  packer
	request request
	regions []*memreg.Region
	reply   []byte

	working  atomic.Bool   // between a request and its reply
	lastWord time.Duration // when the initiator last had a sign of progress
}

// Serve answers a lane's requests until it breaks or is closed. It closes the carrier.
func Serve(host *backend.Host, peer *backend.Peer, conn *link.Conn, shape Shape, carrier Carrier) {
	defer carrier.Close()
	ctx, cancel := context.WithCancel(peer.Context)
	defer cancel()
	context.AfterFunc(ctx, conn.Close)
	s := &server{peer: peer, pipe: newPipe(conn, shape), carrier: carrier, packer: packer{host: host}}
	// A peer that stalls in the middle of a chunk must not keep its staging buffer.
	s.pipe.watch.Quiet = func(d time.Duration) {
		if d >= host.Timeout && s.working.Load() {
			cancel()
		}
	}
	defer peer.Watch(&s.pipe.watch)()
	for seq := uint64(0); s.request.read(s.pipe, shape.Chunk) == nil; seq++ {
		s.working.Store(true)
		if s.answer(ctx, seq) != nil {
			return
		}
		s.working.Store(false)
	}
}

// answer serves one request. Its error is for the lane, not the request.
func (s *server) answer(ctx context.Context, seq uint64) error {
	q := &s.request
	var refused error
	if s.regions, refused = s.peer.Control.Own(q.gens, s.regions[:0]); refused == nil {
		refused = q.check(s.regions)
	}
	payload := Payload{Seq: seq, Len: q.size, ForGPU: refused == nil && s.regions[0].Kind == memreg.VRAM}
	var b Buffer
	var err error
	if q.op == xfer.Write {
		b, err = s.receive(ctx, payload)
	} else {
		b, err = s.carrier.Stage(ctx, payload)
	}
	if err != nil {
		return err
	}
	if refused == nil {
		refused = s.peer.Admit(q.epoch, func() error { return s.touch(b) })
	}
	s.reply = appendReply(s.reply[:0], statusOK, "")
	if refused == nil && q.op == xfer.Read {
		defer s.carrier.Release(b)
		return s.carrier.Send(s.pipe, s.reply, b)
	}
	s.carrier.Release(b)
	if refused != nil {
		s.reply = appendFailure(s.reply[:0], refused)
	}
	return s.pipe.Send(s.reply, nil)
}

// receive keeps the initiator informed while a payload trickles in. Its own
// writes ended long ago, in its socket's buffer, so it would see no progress.
func (s *server) receive(ctx context.Context, p Payload) (Buffer, error) {
	if p.Len <= smallPayload {
		return s.carrier.Receive(ctx, s.pipe, p)
	}
	s.lastWord, s.pipe.trickling = spin.Now(), s
	defer func() { s.pipe.trickling = nil }()
	return s.carrier.Receive(ctx, s.pipe, p)
}

func (s *server) trickled() {
	if now := spin.Now(); now-s.lastWord > 50*time.Millisecond {
		s.lastWord = now
		_ = s.pipe.Send(appendReply(s.reply[:0], statusWorking, ""), nil) // the reply meets any error again
	}
}

func (s *server) touch(b Buffer) error {
	if closed := memreg.EnterAll(s.regions); closed != nil {
		return xfer.StaleRegion(closed)
	}
	defer memreg.LeaveAll(s.regions)
	op := xfer.Write
	if s.request.op == xfer.Write {
		op = xfer.Read // from the buffer into our memory
	}
	return s.packer.move(op, s.regions, s.request.segs, b)
}
