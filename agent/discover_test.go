package agent_test

import (
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func configured(t *testing.T, name string, config agent.Config) *agent.Agent {
	a := must(agent.New(name, config))
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

func TestDirectExchangeNeedsNoSetUp(t *testing.T) {
	home := t.TempDir()
	t.Setenv("XDG_CONFIG_HOME", home)
	visitor := newAgent(t, "visitor")
	assert.Empty(t, visitor.MetadataAddr())
	assert.NoDirExists(t, filepath.Join(home, "ferry"))

	// The visitor may come first.
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	addr := l.Addr().String()
	require.NoError(t, l.Close())
	fetched := make(chan error)
	go func() { fetched <- visitor.FetchRemoteMD(t.Context(), "host", addr, "") }()
	time.Sleep(20 * time.Millisecond)
	host := configured(t, "host", agent.Config{MetadataListen: addr[len("127.0.0.1"):]})
	require.NoError(t, <-fetched)
	assert.Equal(t, addr, host.MetadataAddr(), "an empty host is that of Listen")
	assert.Equal(t, os.FileMode(0o600), must(os.Stat(filepath.Join(home, "ferry/secret"))).Mode())

	got := make([]byte, 3)
	sent, unsent := must(visitor.RegisterBytes([]byte("abc"))), must(visitor.RegisterBytes([]byte("def")))
	require.NoError(t, visitor.SendLocalPartialMD(t.Context(), sent, addr, ""))
	require.NoError(t, transfer(host, xfer.Read, must(host.RegisterBytes(got)), sent, "visitor"))
	assert.Equal(t, "abc", string(got))
	require.ErrorIs(t, host.CheckRemoteMD("visitor", unsent), xfer.ErrNotRegistered)
	require.NoError(t, visitor.SendLocalMD(t.Context(), addr))
	require.NoError(t, host.CheckRemoteMD("visitor", unsent))
	require.NoError(t, visitor.InvalidateLocalMD(t.Context(), addr))
	require.ErrorIs(t, host.CheckRemoteMD("visitor", memreg.List{}), xfer.ErrUnknownPeer)

	require.NoError(t, host.Close())
	require.NoError(t, visitor.InvalidateLocalMD(t.Context(), addr), "a peer that has exited has nothing to forget")
}

func TestDirectExchangeErrors(t *testing.T) {
	const secret = "0123456789abcdef"
	file := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(file, []byte("\ufeff"+secret+"\r\n"), 0o600))
	host := configured(t, "host", agent.Config{MetadataListen: ":0", SecretFile: file})
	for _, c := range []struct {
		config     agent.Config
		name, addr string
		sentinel   error
		words      string
	}{
		{agent.Config{Secret: secret + "x"}, "host", host.MetadataAddr(), xfer.ErrInvalid, "has a different secret"},
		{agent.Config{Secret: "hunter2"}, "host", host.MetadataAddr(), xfer.ErrInvalid, "at least 16"},
		{agent.Config{SecretFile: file + "x"}, "host", host.MetadataAddr(), xfer.ErrInvalid, "no such file"},
		{agent.Config{Secret: secret}, "other", host.MetadataAddr(), xfer.ErrUnknownPeer, `is that of "host"`},
		{agent.Config{Secret: secret}, "host", "localhost", xfer.ErrInvalid, "missing port"},
		{agent.Config{Secret: secret}, "host", "", xfer.ErrNotSupported, "no directory"},
		{agent.Config{Secret: secret, Timeout: 100 * time.Millisecond}, "host", "127.0.0.1:0", xfer.ErrTimeout, "connection refused"},
	} {
		visitor := configured(t, "visitor", c.config)
		err := visitor.FetchRemoteMD(t.Context(), c.name, c.addr, "")
		require.ErrorIs(t, err, c.sentinel)
		require.ErrorContains(t, err, c.words)
		require.ErrorIs(t, visitor.CheckRemoteMD("host", memreg.List{}), xfer.ErrUnknownPeer)
	}
	require.Error(t, configured(t, "stranger", agent.Config{Secret: secret + "x"}).SendLocalMD(t.Context(), host.MetadataAddr()))
	require.ErrorIs(t, host.CheckRemoteMD("stranger", memreg.List{}), xfer.ErrUnknownPeer)
}
