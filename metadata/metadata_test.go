package metadata

import (
	"hash/crc32"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func sample() *Metadata {
	return &Metadata{
		Card:  Card{Name: "décode-0", Incarnation: [32]byte{1, 2}, Started: 1e18, Host: "boot", Process: "p", Backends: []string{"nvlink", "tcp"}},
		Token: [32]byte{3}, Socket: "@ferry-1", Addrs: []string{"127.0.0.1:9", "[::1]:9"}, Seq: 9, GPUs: []string{"GPU-a"},
		Regions: []Region{
			{Range: Range{Kind: memreg.DRAM, Addr: 4096, Len: 100}, Gen: 2, Label: "inbox", Shared: true},
			{Range: Range{Kind: memreg.VRAM, Addr: 1 << 46, Len: 1 << 36, Device: 7}, Gen: 8},
		},
		Partial: true, Scope: []Range{{Kind: memreg.DRAM, Addr: 4096, Len: 1}},
	}
}

// Every release must open what an earlier one wrote. Never change a file in testdata.
func TestVersion1Opens(t *testing.T) {
	blob, err := os.ReadFile("testdata/v1.blob")
	require.NoError(t, err)
	m, err := Decode(blob)
	require.NoError(t, err)
	assert.Equal(t, sample(), m)
}

func TestEveryDamagedBlobIsRefused(t *testing.T) {
	blob := Encode(sample())
	for i := range blob {
		_, err := Decode(blob[:i])
		require.ErrorIs(t, err, xfer.ErrBadMetadata, "cut at %d", i)
		blob[i] ^= 0x10
		_, err = Decode(blob)
		require.ErrorIs(t, err, xfer.ErrBadMetadata, "changed at %d", i)
		blob[i] ^= 0x10
	}
	_, err := Decode(append(blob, '\n'))
	assert.ErrorContains(t, err, "stray bytes")
}

func seal(version int, body []byte) []byte {
	return wire.Marshal(&envelope{Magic: magic, Version: version, Sum: crc32.Checksum(body, castagnoli), Body: body})
}

func TestNonsenseIsNamed(t *testing.T) {
	for words, spoil := range map[string]func(*Metadata){
		"a name of 0 bytes":         func(m *Metadata) { m.Card.Name = "" },
		"region 0 (DRAM":            func(m *Metadata) { m.Regions[0].Range.Len = 1<<64 - 1 },
		"region 1 has generation 2": func(m *Metadata) { m.Regions[1].Gen = 2 },
		"on GPU 1 of 1":             func(m *Metadata) { m.Regions[1].GPU = 1 },
		"scope entry 0":             func(m *Metadata) { m.Scope[0].Kind = 5 },
	} {
		m := sample()
		spoil(m)
		_, err := Decode(Encode(m))
		require.ErrorIs(t, err, xfer.ErrBadMetadata)
		require.ErrorContains(t, err, words)
	}
	_, err := Decode(seal(Version+1, nil))
	assert.ErrorContains(t, err, "upgrade ferry")
}

func FuzzDecode(f *testing.F) {
	f.Add(wire.Marshal(sample()))
	f.Add([]byte("\x81\xa7regions\xdd\x7f\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, blob := range [][]byte{data, seal(Version, data)} { // the second gets past the checksum
			m, err := Decode(blob)
			if err != nil {
				continue
			}
			again, err := Decode(Encode(m))
			require.NoError(t, err)
			require.Equal(t, Encode(m), Encode(again))
			for _, r := range m.Regions {
				require.False(t, m.NewRegion(r).Wraps())
				require.True(t, m.Lists(r.Gen))
			}
		}
	})
}
