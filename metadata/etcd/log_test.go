package etcd

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/metadata"
)

// Regions makes metadata with n regions.
func Regions(n int, label string) *metadata.Metadata {
	m := &metadata.Metadata{Card: metadata.Card{Name: "a"}}
	for range n {
		Register(m, label)
	}
	return m
}

// Register adds a region to m.
func Register(m *metadata.Metadata, label string) {
	m.Seq++
	m.Regions = append(m.Regions, metadata.Region{Range: metadata.Range{Addr: 1<<46 + m.Seq<<12, Len: 2048}, Gen: m.Seq, Label: label})
}

// Deregister removes the region at index i from m.
func Deregister(m *metadata.Metadata, i int) {
	m.Seq++
	m.Regions = slices.Delete(m.Regions, i, i+1)
}

func TestADeltaIsAboutTheSizeOfTheChange(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, labelSize := range []int{0, 1, 10, 12, 42, 1000} {
		for _, removals := range []int{1, 10, 500} {
			label := strings.Repeat("x", labelSize)
			m := Regions(2000, label)
			old := metadata.Encode(m)
			for range removals {
				Deregister(m, random.IntN(len(m.Regions)))
			}
			Register(m, label)
			blob := metadata.Encode(m)
			delta := diff(old, blob)
			require.Less(t, len(delta), 200+labelSize+removals*2*blockSize, "%d removals, labels of %d", removals, labelSize)
			got, err := replay(old, delta)
			require.NoError(t, err)
			require.Equal(t, blob, got)
		}
	}
}

func TestALogStaysInProportionUnderEndlessChurn(t *testing.T) {
	random, m := rand.New(rand.NewPCG(3, 4)), Regions(1000, "")
	var (
		log     entryLog
		stored  []byte
		written int
	)
	const changes = 1000
	for range changes {
		Deregister(m, random.IntN(len(m.Regions)))
		Register(m, "")
		var delta []byte
		if log, delta = log.extend(metadata.Encode(m)); log.deltas == 1 {
			stored = nil
		}
		stored, written = append(stored, delta...), written+len(delta)
		require.LessOrEqual(t, len(stored), 2*len(log.blob)+slack)
		got, err := replay(nil, stored)
		require.NoError(t, err)
		require.Equal(t, log.blob, got)
	}
	require.Less(t, written/changes, 2*keyCost)

	log.deltas, log.cost = maxDeltas, 0
	next, _ := log.extend(log.blob)
	require.NotEqual(t, log.Log, next.Log)
}

func FuzzDelta(f *testing.F) {
	f.Add(metadata.Encode(Regions(20, "a")), metadata.Encode(Regions(21, "a")))
	f.Add([]byte("abc"), []byte("\x01x\x02\x02\x00\x00\x00"))
	f.Add([]byte("abc"), []byte{})
	f.Fuzz(func(t *testing.T, old, blob []byte) {
		got, err := replay(nil, append(diff(nil, old), diff(old, blob)...))
		require.NoError(t, err)
		require.True(t, bytes.Equal(blob, got))
		_, _ = replay(old, blob) // damage must not panic
	})
}

func BenchmarkReplayTheLongestLog(b *testing.B) {
	random, blob := rand.New(rand.NewPCG(5, 6)), metadata.Encode(Regions(100_000, ""))
	var deltas []byte
	for range maxDeltas { // each moves a random share of the blob to its end
		cut := 1 + random.IntN(len(blob)-1)
		for _, n := range []int{0, len(blob) - cut, cut, 0, cut, 0, 0, 0, 0} {
			deltas = binary.AppendUvarint(deltas, uint64(n))
		}
	}
	for b.Loop() {
		_, err := replay(blob, deltas)
		require.NoError(b, err)
	}
}
