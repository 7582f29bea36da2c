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
	assert.Equal(t, blob, Encode(m))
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
		"scope entry 0":             func(m *Metadata) { m.Scope[0].Len = 0 },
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

// laterBody is sample as a later release might write it.
func laterBody() []byte {
	m, extra := sample(), map[string]any{"a": []any{1, "b"}}
	return wire.Marshal(map[string]any{
		"card": map[string]any{
			"name": m.Card.Name, "incarnation": m.Card.Incarnation, "started": m.Card.Started, "rack": extra,
			"host": m.Card.Host, "process": m.Card.Process, "backends": m.Card.Backends,
		},
		"token": m.Token, "socket": m.Socket, "addrs": m.Addrs, "seq": m.Seq, "gpus": m.GPUs, "partial": true, "rails": extra,
		"regions": [][]any{
			{[]any{2, 0, 0, 0}, 1, "", 0, false},
			{[]any{0, 4096, 100, 0, extra}, 2, "inbox", 0, true, extra, nil},
			{[]any{256, 4096, 100, 0}, 3, "", 0, false},
			{[]any{-1, "bucket/key"}, extra},
			{[]any{1, 1 << 46, 1 << 36, 7}, 8, "", 0, false, 1.5},
		},
		"scope": [][]any{{257, 1, 1, 0}, {0, 4096, 1, 0, extra}, {9}},
	})
}

func TestUnknownFieldsAndKindsAreSkipped(t *testing.T) {
	m, err := Decode(seal(Version, laterBody()))
	require.NoError(t, err)
	assert.Equal(t, sample(), m)
}

func TestMissingFieldsAreRefused(t *testing.T) {
	for _, region := range [][]any{nil, {}, {[]any{}}, {[]any{0, 1, 1}, 1, "", 0, false}, {[]any{0, 1, 1, 0}, 1, "", 0}} {
		_, err := Decode(seal(Version, wire.Marshal(map[string]any{"card": sample().Card, "seq": 1, "regions": []any{region}})))
		require.ErrorIs(t, err, xfer.ErrBadMetadata, region)
		require.ErrorContains(t, err, "has only")
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(laterBody())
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
				require.False(t, r.Range.Desc().Wraps())
				require.True(t, r.Gen <= m.Seq && (r.Range.Kind != memreg.VRAM || r.GPU < len(m.GPUs)))
			}
		}
	})
}

func BenchmarkDecode100000Regions(b *testing.B) {
	m := &Metadata{Card: Card{Name: "a"}, Seq: 100_000}
	for i := range m.Seq {
		m.Regions = append(m.Regions, Region{Range: Range{Addr: 1<<46 + i<<12, Len: 2048}, Gen: i + 1})
	}
	blob := Encode(m)
	for b.Loop() {
		_, err := Decode(blob)
		require.NoError(b, err)
	}
}
