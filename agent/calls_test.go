package agent

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/shm"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
)

// FuzzCalls plays a peer that holds the metadata and sends anything over its control link.
func FuzzCalls(f *testing.F) {
	f.Add(uint8(callAsk), wire.Marshal(&call{Backend: shm.Name, Gens: []uint64{1, 1, 7}, Parts: []uint32{1, 2, 0}}))
	f.Add(uint8(callAsk), wire.Marshal(&call{Backend: "nvlink", Gens: []uint64{1}, Parts: []uint32{1 << 31}}))
	f.Add(uint8(callLane), wire.Marshal(&call{Backend: "tcp", Spec: wire.Marshal(map[string]int{"depth": 1, "chunk": 1 << 40})}))
	f.Add(uint8(callLane), wire.Marshal(&call{Backend: "nvlink", Spec: wire.Marshal(map[string]any{"depth": 1, "chunk": 8, "gpu": "x"})}))
	f.Add(uint8(callRevoke), wire.Marshal(&call{Gens: []uint64{9}}))
	f.Add(uint8(callFence), wire.Marshal(&call{Epoch: 3}))
	f.Fuzz(func(t *testing.T, method uint8, body []byte) {
		a, err := New("fuzzed", Config{Listen: "127.0.0.1:0", StagingBytes: backend.MinStaging})
		require.NoError(t, err)
		_, err = a.Alloc(memreg.DRAM, 4096)
		require.NoError(t, err)
		s, err := a.meetSelf().connect(t.Context())
		require.NoError(t, err)
		s.users.Leave()

		frame := link.Frame{Method: method % link.Methods, Body: body}
		if c := new(call); wire.Unmarshal(body, c) == nil {
			c.Token = a.id.Token
			frame.Body = wire.Marshal(c)
		}
		near, far, err := link.Pair()
		require.NoError(t, err)
		defer near.Close()
		frame.Files = append(frame.Files, far)
		reply := s.Serve(frame)
		link.CloseFiles(reply.Files...)
		require.NoError(t, wire.Unmarshal(reply.Body, new(answer)))
		require.NoError(t, a.Close())
	})
}
