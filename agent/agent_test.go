package agent_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

func TestMain(m *testing.M) {
	testenv.Loopback()
	m.Run()
}

func newAgent(t *testing.T, name string, backends ...string) *agent.Agent {
	return configured(t, name, agent.Config{Backends: backends})
}

func transfer(a *agent.Agent, op xfer.Op, local, remote memreg.List, peer string) error {
	req, err := a.CreateXferReq(op, local, remote, peer, xfer.WithNotif([]byte("done")))
	if err == nil {
		err = a.PostXferReq(req)
	}
	if err != nil {
		return err
	}
	return req.Wait(context.Background())
}

func TestSettingsFromTheEnvironment(t *testing.T) {
	t.Setenv("FERRY_BACKENDS", "SHM, tcp")
	t.Setenv("FERRY_ADVERTISE", "127.0.0.2:7,[::1]:8")
	t.Setenv("FERRY_STAGING", "64MiB")
	a := newAgent(t, "a")
	assert.Equal(t, []string{"shm", "tcp"}, a.Backends())
	assert.Equal(t, []string{"127.0.0.2:7", "[::1]:8"}, a.Addrs())
	assert.Equal(t, []string{"tcp"}, newAgent(t, "b", "tcp").Backends(), "the Config wins")
}

func TestBadSettingsAreNamed(t *testing.T) {
	for _, c := range [][3]string{
		{"FERRY_BACKENDS", "rdma", `unknown backend "rdma"`},
		{"FERRY_TIMEOUT", "10", "FERRY_TIMEOUT"},
		{"FERRY_TIMEOUT", "1ms", "the least is 100ms"},
		{"FERRY_STAGING", "1K", "staging memory"},
		{"FERRY_STRICT", "perhaps", "FERRY_STRICT"},
		{"FERRY_LISTEN", "127.0.0.1", "missing port"},
		{"FERRY_SOCKET_DIR", "/no/such/folder", "/no/such/folder"},
	} {
		t.Run(c[0], func(t *testing.T) {
			t.Setenv(c[0], c[1])
			_, err := agent.New("a", agent.Config{})
			require.ErrorIs(t, err, xfer.ErrInvalid)
			assert.ErrorContains(t, err, c[2])
		})
	}
}

func TestTransferToOneself(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		a, buf := newAgent(t, "solo", backend), []byte("abcd....")
		list := must(a.RegisterBytes(buf))
		require.NoError(t, transfer(a, xfer.Write, list.Slice(0, 4), list.Slice(4, 4), "solo"))
		assert.Equal(t, "abcdabcd", string(buf))
		assert.Equal(t, xfer.Notif{From: "solo", Msg: []byte("done")}, must(a.WaitNotif(t.Context())))
		require.ErrorContains(t, transfer(a, xfer.Write, list.Slice(0, 4), list.Slice(3, 4), "solo"), "overlap")
		require.NoError(t, a.DeregisterMem(t.Context(), list))
		require.ErrorIs(t, transfer(a, xfer.Write, list.Slice(0, 4), list.Slice(4, 4), "solo"), xfer.ErrNotRegistered)
	}
}

func TestRegistrationsAreCounted(t *testing.T) {
	a := newAgent(t, "a")
	list := must(a.RegisterBytes(make([]byte, 8)))
	require.NoError(t, a.RegisterMem(list))
	require.ErrorIs(t, a.DeregisterMem(t.Context(), list.Slice(0, 4)), xfer.ErrNotRegistered)
	for left := 1; left >= 0; left-- {
		require.NoError(t, a.DeregisterMem(t.Context(), list))
		assert.Len(t, must(a.RemoteRegions("a")), left)
	}
}

func TestAllocAndFree(t *testing.T) {
	a := newAgent(t, "a")
	buf := must(a.Alloc(memreg.DRAM, 100, agent.WithLabel("x")))
	assert.Equal(t, make([]byte, 100), buf.Bytes)
	assert.Equal(t, buf.List, must(a.RemoteList("a", "x")))
	require.NoError(t, a.RegisterMem(buf.Slice(0, 10)))
	require.ErrorIs(t, a.Free(t.Context(), buf), xfer.ErrHeld)
	require.NoError(t, errors.Join(a.DeregisterMem(t.Context(), buf.Slice(0, 10)), a.Free(t.Context(), buf)))
	require.ErrorIs(t, a.Free(t.Context(), buf), xfer.ErrInvalid)
	_, err := a.Alloc(memreg.DRAM, 1<<60)
	require.ErrorIs(t, err, xfer.ErrLimit)
}

func TestOlderMetadataChangesNothing(t *testing.T) {
	a, b := newAgent(t, "a"), newAgent(t, "b")
	first := must(b.RegisterBytes(make([]byte, 8)))
	old := must(b.GetLocalMD())
	second := must(b.RegisterBytes(make([]byte, 9)))
	require.NoError(t, b.DeregisterMem(t.Context(), first))
	must(a.LoadRemoteMD(must(b.GetLocalMD())))
	must(a.LoadRemoteMD(old))
	assert.Equal(t, second, must(a.RemoteList("b", "")))
}

func TestAlteredMetadataReachesNothing(t *testing.T) {
	a, b := newAgent(t, "a"), newAgent(t, "b")
	memory := make([]byte, 64)
	remote, local := must(b.RegisterBytes(memory[:8])), must(a.RegisterBytes([]byte(strings.Repeat("x", 64))))
	md := must(metadata.Decode(must(b.GetLocalMD())))
	md.Regions[0].Range.Len = 64
	must(a.LoadRemoteMD(metadata.Encode(md)))
	require.ErrorIs(t, transfer(a, xfer.Write, local, remote.Slice(0, 64), "b"), xfer.ErrBadMetadata)
	assert.Equal(t, make([]byte, 64), memory)
}

func TestNoBackendInCommon(t *testing.T) {
	a, b := newAgent(t, "a", "shm"), newAgent(t, "b", "tcp")
	local, remote := must(a.RegisterBytes(make([]byte, 8))), must(b.RegisterBytes(make([]byte, 8)))
	err := transfer(a, xfer.Write, local, remote, must(a.LoadRemoteMD(must(b.GetLocalMD()))))
	require.ErrorIs(t, err, xfer.ErrNoRoute)
	assert.ErrorContains(t, err, "shm: the peer does not use it; ucx: left out of Config.Backends")
}

func TestMisuseIsAnError(t *testing.T) {
	a, other := newAgent(t, "a"), newAgent(t, "other")
	list := must(a.RegisterBytes(make([]byte, 8)))
	req := must(a.CreateXferReq(xfer.Read, list.Slice(0, 4), list.Slice(4, 4), "a"))
	require.ErrorContains(t, req.Wait(t.Context()), "has not been posted")
	require.ErrorIs(t, other.PostXferReq(req), xfer.ErrInvalid)
	require.ErrorIs(t, a.PostXferReq(nil), xfer.ErrInvalid)
	require.ErrorIs(t, a.PostXferReq(req, xfer.WithNotif(make([]byte, xfer.MaxNotif+1))), xfer.ErrLimit)
	require.ErrorIs(t, a.GenNotif("nobody", nil), xfer.ErrUnknownPeer)
	require.NoError(t, a.ReleaseXferReq(req))
	require.ErrorContains(t, a.PostXferReq(req), "has been released")

	require.NoError(t, a.Close())
	require.ErrorIs(t, a.RegisterMem(list), xfer.ErrClosed)
	_, err := a.WaitNotif(t.Context())
	require.ErrorIs(t, err, xfer.ErrClosed)
}
