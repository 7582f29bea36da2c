package link

import (
	"bytes"
	"context"
	"log/slog"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// echo answers each call with its body.
type echo struct{}

func (echo) Message(f Frame) error {
	CloseFiles(f.Files...)
	return nil
}
func (echo) Serve(f Frame) Frame     { return Frame{Body: f.Body, Files: f.Files} }
func (echo) Tick(time.Duration) bool { return false }

func socketPair(t *testing.T) (near, far *Conn) {
	near, file, err := Pair()
	require.NoError(t, err)
	defer CloseFiles(file)
	far, err = FileConn(file)
	require.NoError(t, err)
	return near, far
}

func TestCallsCarryBodiesAndFiles(t *testing.T) {
	l, err := Loopback()
	require.NoError(t, err)
	l.Start(echo{}, time.Minute, time.Minute, time.AfterFunc)
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer CloseFiles(r)

	body := bytes.Repeat([]byte("ferry"), MaxBody/5)
	reply, err := l.Call(t.Context(), Frame{Body: body, Files: []*os.File{w}})
	require.NoError(t, err)
	assert.True(t, bytes.Equal(body, reply.Body))
	_, err = reply.Files[0].WriteString("x")
	require.NoError(t, err)
	CloseFiles(reply.Files...)
	n, _ := r.Read(make([]byte, 2))
	assert.Equal(t, 1, n)

	l.Fail(context.Canceled)
	assert.True(t, l.Finish(t.Context(), true))
}

func TestSilenceTakesTheLinkDown(t *testing.T) {
	near, far := socketPair(t)
	l := New(near)
	l.Start(echo{}, 50*time.Millisecond, time.Minute, time.AfterFunc)
	_, err := l.Call(t.Context(), Frame{})
	require.ErrorIs(t, err, ErrSilent)

	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	assert.False(t, l.Finish(brief, true), "a silent peer on this host may still be copying")
	far.Drop()
}

func TestOnlyTheRightKeyAndTokenGetIn(t *testing.T) {
	var server, client *Identity
	for _, id := range []**Identity{&server, &client} {
		var err error
		*id, err = NewIdentity("server")
		require.NoError(t, err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	admitted := make(chan ID, 3)
	go server.Serve(t.Context(), listener, time.Minute, slog.Default(), func(_ context.Context, c *Conn) {
		admitted <- c.Peer
		assert.NoError(t, c.Send([]byte("welcome")))
		c.Drop()
	})
	greet := func(target *Target) error {
		c, err := client.Dial(t.Context(), "tcp", listener.Addr().String(), target)
		if err != nil {
			return err
		}
		defer c.Drop()
		_, err = c.Receive(100)
		return err
	}
	err = greet(&Target{Name: "other", ID: client.ID, Token: server.Token})
	require.ErrorIs(t, err, ErrWrongAgent)
	require.NotErrorIs(t, err, ErrRestarted)
	require.ErrorIs(t, greet(&Target{Name: "server", ID: client.ID, Token: server.Token}), ErrRestarted)
	require.Error(t, greet(&Target{ID: server.ID, Token: client.Token}))
	assert.Empty(t, admitted)
	require.NoError(t, greet(&Target{ID: server.ID, Token: server.Token}))
	assert.Equal(t, client.ID, <-admitted)
}

func FuzzLink(f *testing.F) {
	var all []byte
	for _, frame := range []Frame{{Kind: kindBeat}, {Kind: kindCall, ID: 1, Body: []byte("x")}, {Kind: FirstUserKind}, {Kind: kindReply}, {Kind: kindBye}} {
		all = append(frame.appendHeader(all), frame.Body...)
		f.Add(bytes.Clone(all))
	}
	f.Add([]byte("\x02\x00\x09\x00\xff\xff\xff\xff12345678"))
	f.Fuzz(func(t *testing.T, data []byte) {
		near, far := socketPair(t)
		l := New(near)
		l.Start(echo{}, time.Minute, time.Minute, time.AfterFunc)
		_, _ = far.Write(data[:min(len(data), 64<<10)]) // the link may hang up first
		far.Drop()
		<-l.Context().Done()
		require.True(t, l.Finish(t.Context(), true))
	})
}
