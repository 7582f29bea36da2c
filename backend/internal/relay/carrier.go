package relay

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/staging"
)

// Shape is how a group of lanes is laid out. The opener sends it to the owner.
type Shape struct {
	Lanes int           `msgpack:"-"`
	Depth int           `msgpack:"depth"` // chunks in flight on a lane
	Chunk uint64        `msgpack:"chunk"` // the most bytes in one
	Spin  time.Duration `msgpack:"spin"`  // how long a reader polls before it parks
	// Cut, if set, may choose a smaller chunk for a plan.
	Cut func(*backend.Plan) uint64 `msgpack:"-"`
}

// expressChunk is the size up to which a request takes the lane for small ones.
const expressChunk = 64 << 10

// Check fails if a shape from a peer has chunks above limit, or is absurd.
func (s Shape) Check(limit uint64) error {
	if s.Depth < 1 || s.Depth > 256 || s.Chunk < 1 || s.Chunk > limit || s.Spin > time.Millisecond {
		return fmt.Errorf("an unacceptable lane: %+v", s)
	}
	return nil
}

// WindowSize is the memory that holds all the chunks in flight on a lane.
func (s Shape) WindowSize() uint64 { return uint64(s.Depth) * s.Chunk }

// Payload identifies the packed bytes of one request of a lane.
type Payload struct {
	Seq, Len uint64
	ForGPU   bool // a GPU will pack or unpack it
	// Waiting is called now and then while the payload waits for staging memory.
	Waiting func()
}

// Buffer is where a payload lies in this process.
type Buffer struct {
	Region    *backend.Region
	Addr, Len uint64
	loan      *staging.Loan
}

// Bytes is a buffer in host memory.
func (b Buffer) Bytes() []byte { return hostmem.Bytes(b.Addr, b.Len) }

// Carrier takes payloads across a lane. Sending and receiving run concurrently.
type Carrier interface {
	// Stage returns the buffer to pack an outgoing payload into.
	Stage(context.Context, Payload) (Buffer, error)
	// Send delivers head, which announces the staged payload.
	Send(p *Pipe, head []byte, b Buffer) error
	// Receive returns the buffer that holds an announced payload.
	Receive(context.Context, *Pipe, Payload) (Buffer, error)
	// Release ends the use of a buffer from Stage or Receive.
	Release(Buffer)
	Close()
}

// Stream carries payloads in the socket itself.
type Stream struct {
	Quota *staging.Quota
	// small spares short payloads the pool, where they could wait behind long ones.
	small [2]*backend.Region
}

const smallPayload = 16 << 10

func (s *Stream) buffer(ctx context.Context, p Payload, dir staging.Direction) (b Buffer, err error) {
	if p.Len > smallPayload || p.ForGPU {
		if b.loan, err = s.Quota.Borrow(ctx, dir, p.Waiting); err == nil {
			b.Region = b.loan.Region
		}
	} else if b.Region = s.small[dir]; b.Region == nil {
		b.Region, err = staging.NewBuffer(smallPayload)
		s.small[dir] = b.Region
	}
	if err != nil {
		return Buffer{}, err
	}
	b.Addr, b.Len = b.Region.Addr, p.Len
	return b, nil
}

// Stage implements Carrier.
func (s *Stream) Stage(ctx context.Context, p Payload) (Buffer, error) {
	return s.buffer(ctx, p, staging.Sending)
}

// Send implements Carrier.
func (*Stream) Send(p *Pipe, head []byte, b Buffer) error { return p.Send(head, b.Bytes()) }

// Receive implements Carrier.
func (s *Stream) Receive(ctx context.Context, pipe *Pipe, p Payload) (Buffer, error) {
	b, err := s.buffer(ctx, p, staging.Receiving)
	if err == nil {
		if _, err = io.ReadFull(pipe, b.Bytes()); err != nil {
			s.Release(b)
		}
	}
	return b, err
}

// Release implements Carrier.
func (*Stream) Release(b Buffer) {
	if b.loan != nil {
		b.loan.Return()
	}
}

// Close implements Carrier.
func (s *Stream) Close() {
	for _, r := range s.small {
		if r != nil {
			r.Release()
		}
	}
}

// Window carries payloads in memory that both sides reach, one slot for each
// chunk in flight. Only their announcements go through the socket.
type Window struct {
	Region *backend.Region // released on Close
	Shape  Shape
}

// Stage implements Carrier.
func (w *Window) Stage(_ context.Context, p Payload) (Buffer, error) {
	return Buffer{Region: w.Region, Addr: w.Region.Addr + p.Seq%uint64(w.Shape.Depth)*w.Shape.Chunk, Len: p.Len}, nil
}

// Send implements Carrier.
func (*Window) Send(p *Pipe, head []byte, _ Buffer) error { return p.Send(head, nil) }

// Receive implements Carrier.
func (w *Window) Receive(ctx context.Context, _ *Pipe, p Payload) (Buffer, error) {
	return w.Stage(ctx, p)
}

// Release implements Carrier.
func (*Window) Release(Buffer) {}

// Close implements Carrier.
func (w *Window) Close() { w.Region.Release() }
