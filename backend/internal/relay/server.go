package relay

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// server is the owner's end of a lane.
type server struct {
	guard   backend.Guard
	pipe    *Pipe
	carrier Carrier
	packer  packer
	request request
	reply   []byte

	working    atomic.Bool   // between a request and its reply
	lastReport time.Duration // when the initiator last had a sign of progress
	report     func()        // reportProgress, bound once
}

// Serve answers a lane's requests until it breaks or is closed. It closes the carrier.
func Serve(host *resources.Host, peer *backend.Peer, conn net.Conn, shape Shape, carrier Carrier) {
	defer carrier.Close()
	ctx, cancel := context.WithCancel(peer.Context)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() }) // it may be closed already
	s := &server{guard: peer.Control.NewGuard(), pipe: newPipe(conn, shape), carrier: carrier, packer: packer{host: host}}
	s.report = s.reportProgress
	// A peer whose lanes have all stalled must not keep its staging buffers.
	defer peer.Control.Watch(func(beat backend.Heartbeat) bool {
		working := s.working.Load()
		quiet, moved := s.pipe.tick(beat, working)
		if working && min(quiet, beat.Quiet) >= host.Timeout {
			cancel()
		}
		return moved
	})()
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
	payload := Payload{Seq: seq, Len: q.size, ForGPU: q.kind == memreg.VRAM, Waiting: s.report}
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
	refused := s.touch(b)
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
	s.lastReport, s.pipe.trickling = spin.Now(), s.report
	defer func() { s.pipe.trickling = nil }()
	return s.carrier.Receive(ctx, s.pipe, p)
}

func (s *server) reportProgress() {
	if now := spin.Now(); now-s.lastReport > 50*time.Millisecond {
		s.lastReport = now
		s.pipe.stall.Restart()
		_ = s.pipe.Send(appendReply(s.reply[:0], statusWorking, ""), nil) // the reply meets any error again
	}
}

func (s *server) touch(b Buffer) error {
	regions, err := s.guard.Enter(s.request.posted, s.request.gens)
	if err != nil {
		return err
	}
	defer s.guard.Leave()
	if err := s.request.check(regions); err != nil {
		return err
	}
	op := xfer.Write
	if s.request.op == xfer.Write {
		op = xfer.Read // from the buffer into our memory
	}
	return s.packer.move(op, regions, s.request.segs, b)
}
