package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/xfer"
)

func TestFenceDuringAHandshakeKeepsTheLink(t *testing.T) {
	var agents [2]*Agent
	var peers [2]*peer
	for i, name := range []string{"owner", "writer"} {
		a, err := New(name, Config{Listen: "127.0.0.1:0"})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, a.Close()) })
		agents[i] = a
	}
	for i, a := range agents {
		blob, err := agents[1-i].GetLocalMD()
		require.NoError(t, err)
		name, err := a.LoadRemoteMD(blob)
		require.NoError(t, err)
		peers[i], err = a.peer(name)
		require.NoError(t, err)
	}
	owner, writer := agents[0], agents[1]

	peers[0].adopting.Lock() // the handshake stops here, after the greetings
	connected := make(chan error)
	go func() { connected <- writer.MakeConnection(t.Context(), "owner") }()
	time.Sleep(100 * time.Millisecond)
	require.NoError(t, owner.FencePeer(t.Context(), "writer"))
	peers[0].adopting.Unlock()
	require.NoError(t, <-connected)

	require.Eventually(t, func() bool { epoch, _ := peers[1].epochs(); return epoch == 1 }, 10*time.Second, time.Millisecond)
	require.Equal(t, []xfer.Event{{Peer: "owner", Kind: xfer.PeerUp}}, writer.GetEvents())
}
