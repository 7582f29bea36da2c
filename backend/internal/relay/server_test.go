package relay

import (
	"bytes"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/staging"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// owner has a live region, generation 1, and a revoked one, 2, between guard
// pages. It has fenced what was posted before 1.
type owner struct {
	backend.Control
	memory []byte
	live   *backend.Region
}

const page = 4096

func newOwner(t testing.TB) *owner {
	memory, err := hostmem.Map(4 * page)
	require.NoError(t, err)
	t.Cleanup(func() { hostmem.Unmap(memory) })
	return &owner{memory: memory, live: &backend.Region{Desc: memreg.DescOf(memory[page:][:page]), Gen: 1}}
}

func (o *owner) NewGuard() backend.Guard                        { return o }
func (*owner) Watch(func(backend.Heartbeat) bool) (stop func()) { return func() {} }
func (*owner) Leave()                                           {}

func (o *owner) Enter(posted backend.Stamp, gens []uint64) (regions []*backend.Region, _ error) {
	if posted < 1 {
		return nil, xfer.ErrFenced
	}
	for _, gen := range gens {
		if gen != 1 {
			return nil, xfer.ErrStale
		}
		regions = append(regions, o.live)
	}
	return regions, nil
}

// serve sends data down a lane, as an authenticated peer, and returns all that comes back.
func (o *owner) serve(t *testing.T, data []byte) io.Reader {
	near, file, err := link.Pair()
	require.NoError(t, err)
	defer near.Close()
	far, err := link.FileConn(file)
	link.CloseFiles(file)
	require.NoError(t, err)
	host, peer := resources.New(time.Minute, staging.MinLimit), &backend.Peer{Context: t.Context(), Control: o}
	defer host.Close()
	go func() {
		_, _ = near.Conn.Write(data) // the owner may hang up first
		_ = near.Conn.(*net.UnixConn).CloseWrite()
	}()
	replies := make(chan []byte)
	go func() {
		all, _ := io.ReadAll(near.Conn) // a reset ends it too
		replies <- all
	}()
	Serve(host, peer, far, Shape{Depth: 1, Chunk: expressChunk}, &Stream{Quota: host.Staging.NewQuota()})
	require.Equal(t, make([]byte, page), o.memory[:page], "the guard below")
	require.Equal(t, make([]byte, 2*page), o.memory[2*page:], "the revoked region and the guard above")
	return bytes.NewReader(<-replies)
}

func frame(op xfer.Op, posted backend.Stamp, gen uint64, segs ...backend.Segment) []byte {
	var size uint64
	for _, s := range segs {
		size += s.Len
	}
	b := new(encoder).request(&backend.Plan{Op: op, Remote: []*backend.Region{{Gen: gen}}}, posted, segs, size)
	return append(b, bytes.Repeat([]byte{0xEE}, int(size)*int(op))...)
}

func TestOwnerChecksEveryRange(t *testing.T) {
	o := newOwner(t)
	live := o.live.Addr
	good := backend.Segment{Remote: live + 100, Len: 8}
	for name, c := range map[string]struct {
		posted   backend.Stamp
		gen      uint64
		bad      backend.Segment
		sentinel error
	}{
		"below":    {1, 1, backend.Segment{Remote: live - 1, Len: 8}, xfer.ErrNotRegistered},
		"above":    {1, 1, backend.Segment{Remote: live + page - 7, Len: 8}, xfer.ErrNotRegistered},
		"wrapping": {1, 1, backend.Segment{Remote: 1<<64 - 4, Len: 8}, xfer.ErrNotRegistered},
		"unknown":  {1, 9, good, xfer.ErrStale},
		"revoked":  {1, 2, backend.Segment{Remote: live + page, Len: 8}, xfer.ErrStale},
		"fenced":   {0, 1, good, xfer.ErrFenced},
	} {
		for _, op := range []xfer.Op{xfer.Read, xfer.Write} {
			first := good
			if name == "revoked" {
				first.Remote += page
			}
			replies := o.serve(t, append(frame(op, c.posted, c.gen, first, c.bad), frame(xfer.Read, 1, 1, good)...))
			_, refused, err := readReply(replies, new([replySize]byte))
			require.NoError(t, err)
			require.ErrorIs(t, refused, c.sentinel, name)
			rest, _ := io.ReadAll(replies)
			require.Equal(t, make([]byte, replySize+8), rest, "%s: the lane goes on, and even the good range was not written", name)
		}
	}
}

func FuzzServe(f *testing.F) {
	o := newOwner(f)
	f.Add(frame(xfer.Write, 1, 1, backend.Segment{Remote: page, Len: 8}, backend.Segment{Remote: 2*page - 4, Len: 4}))
	f.Add(frame(xfer.Read, 1, 2, backend.Segment{Remote: 2 * page, Len: 8}))
	f.Add(bytes.Repeat([]byte{0xFF}, 64))
	f.Fuzz(func(t *testing.T, data []byte) {
		// The first addresses are offsets, so that the fuzzer can hit the memory.
		data = bytes.Clone(data)
		for at := requestSize + 8; at+8 <= min(len(data), 64); at += rangeSize {
			le.PutUint64(data[at:], le.Uint64(data[at:])+hostmem.Addr(o.memory))
		}
		o.serve(t, data)
	})
}

func FuzzReply(f *testing.F) {
	f.Add(appendFailure(nil, xfer.ErrFenced))
	f.Add(appendReply(nil, statusOK, ""))
	f.Fuzz(func(t *testing.T, data []byte) {
		if status, refused, err := readReply(bytes.NewReader(data), new([replySize]byte)); err == nil {
			require.Equal(t, status >= firstFailure, refused != nil)
		}
	})
}
