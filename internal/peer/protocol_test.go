package peer

import (
	"context"
	"io"
	"log/slog"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/nvlink"
	"github.com/ferryxfer/ferry/backend/shm"
	"github.com/ferryxfer/ferry/backend/tcp"
	"github.com/ferryxfer/ferry/internal/alloc"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/internal/staging"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// loopbackTable is a Table with the built-in backends, which listens on 127.0.0.1.
type loopbackTable struct {
	*Table
	endpoint *tappedEndpoint
}

// tappedEndpoint is a Network that shows a test each connection before its first message.
type tappedEndpoint struct {
	link.Endpoint
	tap func(*link.Conn)
}

func (e *tappedEndpoint) Dial(ctx context.Context, target *link.Target) (*link.Conn, error) {
	c, err := e.Endpoint.Dial(ctx, target)
	if err == nil {
		e.tap(c)
	}
	return c, err
}

type admitAnything struct{}

func (admitAnything) Admit(_, _ *backend.Region) error     { return nil }
func (admitAnything) Remappable(*backend.Region) bool      { return false }
func (admitAnything) Remapped() func(*backend.Region) bool { return nil }
func (admitAnything) SameMemory(_, _ *backend.Region) bool { return true }

func newLoopbackTable(t *testing.T, name string, tap func(*link.Conn)) loopbackTable {
	const timeout = time.Minute
	id, err := link.NewIdentity(name)
	require.NoError(t, err)
	if tap == nil {
		tap = func(*link.Conn) {}
	}
	e, host, log := &tappedEndpoint{link.Endpoint{ID: id}, tap}, resources.New(timeout, staging.MinLimit), slog.New(slog.DiscardHandler)
	require.NoError(t, e.ListenTCP("127.0.0.1:0", nil))
	backends, err := route.Open([]backend.Driver{nvlink.Driver(host), shm.Driver(host), tcp.Driver(host)}, backend.Env{Timeout: timeout, Log: log})
	require.NoError(t, err)
	ctx, stop := context.WithCancel(context.Background())
	table := NewTable(Config{
		Card:    &metadata.Card{Name: name, Incarnation: id.ID, Host: "host", Process: "process", Backends: backends.Names()},
		Timeout: timeout, Log: log, Network: e, Clock: time.AfterFunc, Backends: backends, Registry: registry.New(ctx, timeout, admitAnything{}),
	})
	e.Serve(ctx, timeout, log, func(ctx context.Context, c *link.Conn) {
		tap(c)
		table.Accept(ctx, c)
	})
	t.Cleanup(func() {
		table.Drain()
		stop()
		e.Close()
		assert.NoError(t, table.Close())
		assert.NoError(t, table.Registry.Close())
		backends.Close()
		host.Close()
	})
	return loopbackTable{table, e}
}

func (l loopbackTable) meet(t *testing.T, other loopbackTable) *Peer {
	addrs, _ := other.endpoint.Addrs()
	p, err := l.Load(&metadata.Metadata{Card: *other.Card, Token: other.endpoint.ID.Token, Addrs: addrs})
	require.NoError(t, err)
	return p
}

// requireOneLink checks that a session works, and is the only one that its table has had.
func requireOneLink(t *testing.T, s *Session) {
	_, err := demand(t.Context(), s, proto.Ping, new(proto.None))
	require.NoError(t, err)
	require.Equal(t, []xfer.Event{{Peer: s.peer.Card.Name, Kind: xfer.PeerUp}}, s.peer.table.Events.Take())
}

func TestUnknownMethodsAndFramesLeaveTheLinkUp(t *testing.T) {
	newer, older := newLoopbackTable(t, "newer", nil), newLoopbackTable(t, "older", nil)
	p, future := newer.meet(t, older), proto.Method[proto.Name, proto.None]{ID: 200}
	s, err := p.Connect(t.Context())
	require.NoError(t, err)

	_, _, err = call(t.Context(), s, future, &proto.Name{Name: "on the link"})
	assert.True(t, proto.HasCode(err, proto.Unsupported), err)

	c, err := newer.Network.Dial(t.Context(), p.target.Load())
	require.NoError(t, err)
	defer c.Drop()
	reply, err := proto.Exchange(t.Context(), c, future.Request(&proto.Name{Name: "first"}), proto.MaxHandshake)
	require.NoError(t, err)
	_, err = future.Result(reply)
	assert.True(t, proto.HasCode(err, proto.Unsupported), err)

	s.link.Send(link.Frame{Kind: 200, ID: 7, Body: []byte("no notification")})
	requireOneLink(t, s)
	p.Notify([]byte("a notification"))
	_, msg, err := older.Inbox.Wait(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "a notification", string(msg))
}

func TestAnUnknownFeatureIsSkipped(t *testing.T) {
	newer, older := newLoopbackTable(t, "newer", nil), newLoopbackTable(t, "older", nil)
	p := newer.meet(t, older)
	c, err := newer.Network.Dial(t.Context(), p.target.Load())
	require.NoError(t, err)
	h := &handshake{ours: p.newHello()}
	h.ours.Features = []string{"teleport", proto.Plaintext}
	reply, err := proto.Exchange(t.Context(), c, proto.OpenLink.Request(h.ours), proto.MaxHandshake)
	require.NoError(t, err)
	h.theirs, err = proto.OpenLink.Result(reply)
	require.NoError(t, err)
	assert.Empty(t, h.theirs.Features)

	h.link = link.New(c)
	p.mu.Lock()
	p.adopt(h)
	s := p.session
	p.mu.Unlock()
	requireOneLink(t, s)
	assert.False(t, s.plaintext, "only one side lists it")
}

// pausedSocket calls pause after each read, or before each write.
type pausedSocket struct {
	io.ReadWriter
	pause func()
}

func (s pausedSocket) Read(p []byte) (int, error) {
	defer s.pause()
	return s.ReadWriter.Read(p)
}

func (s pausedSocket) Write(p []byte) (int, error) {
	s.pause()
	return s.ReadWriter.Write(p)
}

// The owner's Hello has been stamped in both cases, so it does not tell of the fence.
func TestFenceDuringAHandshakeKeepsTheLink(t *testing.T) {
	for name, atOwner := range map[string]bool{"before the owner has the link": true, "before the writer has it": false} {
		t.Run(name, func(t *testing.T) {
			held, resume := make(chan struct{}), make(chan struct{})
			pause := sync.OnceFunc(func() {
				close(held)
				<-resume
			})
			var ownerTap, writerTap func(*link.Conn)
			if atOwner {
				ownerTap = func(c *link.Conn) { c.Layer(c.Conn, pausedSocket{c.Conn, pause}) }
			} else {
				writerTap = func(c *link.Conn) { c.Layer(pausedSocket{c.Conn, pause}, c.Conn) }
			}
			owner, writer := newLoopbackTable(t, "owner", ownerTap), newLoopbackTable(t, "writer", writerTap)
			p, back := writer.meet(t, owner), owner.meet(t, writer)
			connected := make(chan *Session)
			go func() {
				s, err := p.Connect(t.Context())
				assert.NoError(t, err)
				connected <- s
			}()
			<-held
			assert.NoError(t, owner.Fence(t.Context(), "writer"))
			close(resume)
			s := <-connected
			require.NotNil(t, s)
			requireOneLink(t, s)

			p.mu.Lock()
			fencedAt := p.fencedAt
			p.mu.Unlock()
			require.Positive(t, fencedAt, "the first reply tells of the fence")
			served, err := back.Connect(t.Context())
			require.NoError(t, err)
			requireOneLink(t, served)
			guard := (&control{session: served}).NewGuard()
			_, err = guard.Enter(fencedAt-1, nil)
			require.ErrorIs(t, err, xfer.ErrFenced)
			_, err = guard.Enter(fencedAt, nil)
			require.NoError(t, err)
			guard.Leave()
		})
	}
}

// FuzzCalls plays a peer that holds the metadata and sends anything over its control link.
func FuzzCalls(f *testing.F) {
	cudafake.Choose() // so that nvlink runs
	seed := func(m *proto.Message) { f.Add(m.Method, []byte(m.Body)) }
	seed(proto.Lease.Request(&proto.LeaseRequest{Gens: []uint64{0, 1}, Parts: []uint32{0, 0}}))
	seed(proto.Lease.Request(&proto.LeaseRequest{Backend: "shm", Gens: []uint64{1, 1, 7, 0}, Parts: []uint32{1, 2, 0, 1}}))
	seed(proto.Lease.Request(&proto.LeaseRequest{Backend: "nvlink", Gens: []uint64{1, 0}, Parts: []uint32{1 << 31, 0}}))
	seed(proto.OpenLane.Request(&proto.Lane{Backend: "tcp", Spec: wire.Marshal(map[string]int{"depth": 1, "chunk": 1 << 40})}))
	seed(proto.OpenLane.Request(&proto.Lane{Backend: "shm", Spec: wire.Marshal(map[string]int{"depth": 1, "chunk": 8})}))
	seed(proto.OpenLane.Request(&proto.Lane{Backend: "nvlink", Spec: wire.Marshal(map[string]any{"depth": 1, "chunk": 8, "gpu": "x"})}))
	seed(proto.Revoke.Request(&proto.Revocation{Gens: []uint64{1, 1, 9}}))
	seed(proto.Fence.Request(new(proto.None)))
	seed(proto.OpenFile.Request(&proto.Name{Name: "file"}))
	f.Fuzz(func(t *testing.T, method uint8, body []byte) {
		l := newLoopbackTable(t, "fuzzed", nil)
		m, err := alloc.New(memreg.DRAM, 4096, 0)
		require.NoError(t, err)
		require.NoError(t, l.Registry.Register(registry.Registration{List: memreg.List{Descs: []memreg.Desc{m.Desc}}, Memory: m}))
		defer l.ShareFile("file", m.File)()
		s, err := l.self().Connect(t.Context())
		require.NoError(t, err)
		require.Len(t, s.conns, 3)

		near, far, err := link.Pair()
		require.NoError(t, err)
		defer near.Drop()
		request := &proto.Message{Method: method, Token: &l.endpoint.ID.Token, Body: body}
		reply := s.Serve(link.Frame{Method: method, Body: request.Encode(), Files: []*os.File{far}})
		link.CloseFiles(reply.Files...)
		_, err = proto.Decode(reply.Body)
		require.NoError(t, err)
	})
}
