package memreg_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/memreg"
)

func TestContainsDoesNotWrap(t *testing.T) {
	d := memreg.Desc{Addr: 100, Len: 10}
	assert.True(t, d.Contains(100, 10))
	assert.False(t, d.Contains(101, 10))
	assert.False(t, d.Contains(99, 1))
	assert.False(t, d.Contains(105, 1<<64-3))
}

func TestParseKind(t *testing.T) {
	for text, want := range map[string]memreg.Kind{"VRAM": memreg.VRAM, " cuda": memreg.VRAM, "dram": memreg.DRAM, "CPU": memreg.DRAM} {
		kind, err := memreg.ParseKind(text)
		require.NoError(t, err)
		assert.Equal(t, want, kind)
	}
	_, err := memreg.ParseKind("disk")
	assert.ErrorContains(t, err, `"disk"`)
}
