package wire

import (
	"bytes"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

type message struct {
	Name  string
	Data  []byte
	Gens  []uint64
	Items []struct{ A, B []byte }
}

func FuzzUnmarshalAllocatesOnlyForWhatItIsSent(f *testing.F) {
	f.Add(Marshal(&message{Name: "a", Data: []byte{1}, Gens: []uint64{1 << 60}}))
	f.Add([]byte("\x81\xa4Data\xc6\x7f\xff\xff\xff"))
	f.Add([]byte("\x81\xa4Gens\xdd\x7f\xff\xff\xff"))
	f.Add(append([]byte("\x81\xa1x"), bytes.Repeat([]byte{0x91}, 100_000)...))
	f.Fuzz(func(t *testing.T, data []byte) {
		var before, after runtime.MemStats
		var m message
		runtime.ReadMemStats(&before)
		err := Unmarshal(data, &m)
		runtime.ReadMemStats(&after)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20+200*len(data)))
		if err == nil {
			require.NoError(t, Unmarshal(Marshal(&m), new(message)))
		}
	})
}
