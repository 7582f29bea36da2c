package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseCase(t *testing.T) {
	for text, want := range map[string]Case{
		"4K": {4096, 1, false}, "4KiB": {4096, 1, false}, "4kbX2": {4096, 2, false}, " 1.5M x 3:S": {3 << 19, 3, true}, "8x1:c": {8, 1, false},
	} {
		c, err := ParseCase(text, false)
		require.NoError(t, err)
		assert.Equal(t, want, c, text)
	}
	for _, text := range []string{"", "0", "4Kx", "4Kx-1", "4Q", "4K:z", "1Tx2", "1x99999999"} {
		_, err := ParseCase(text, false)
		assert.ErrorContains(t, err, `"`+text+`"`)
	}
}

func FuzzParseCase(f *testing.F) {
	f.Add("32Kx4096:s")
	f.Add("1e30")
	f.Fuzz(func(t *testing.T, text string) {
		if c, err := ParseCase(text, true); err == nil {
			require.True(t, c.Size > 0 && c.Count > 0 && c.poolBytes() <= 2<<40)
		}
	})
}
