package alloc

import (
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// fake is nil on a real GPU.
var fake = cudafake.Choose()

func TestMemoryIsUsableAndFreedOnce(t *testing.T) {
	for shareable, allocate := range map[bool]func(memreg.Kind, uint64, int) (*Memory, error){false: New, true: NewShareable} {
		for _, kind := range []memreg.Kind{memreg.DRAM, memreg.VRAM} {
			m, err := allocate(kind, 5001, 0)
			require.NoError(t, err)
			require.EqualValues(t, 5001, m.Len)
			require.Equal(t, shareable || kind == memreg.DRAM, m.File != nil)
			require.NoError(t, rawmem.Fill(kind, m.Desc, rawmem.Pattern(1)))
			require.NoError(t, rawmem.Check(kind, m.Desc, rawmem.Pattern(1)))
			if kind == memreg.DRAM {
				mapped, err := hostmem.MapShared(m.File, m.Len)
				require.NoError(t, err)
				require.Equal(t, m.Bytes, mapped)
				hostmem.Unmap(mapped)
			}
			m.Free()
			m.Free()
			if m.File != nil {
				require.ErrorIs(t, m.File.Close(), os.ErrClosed)
			}
		}
		for _, c := range []struct {
			kind     memreg.Kind
			n        uint64
			sentinel error
		}{
			{memreg.DRAM, 0, xfer.ErrInvalid}, {99, 1, xfer.ErrInvalid},
			{memreg.DRAM, math.MaxUint64, xfer.ErrLimit}, {memreg.VRAM, math.MaxUint64, xfer.ErrFault},
		} {
			_, err := allocate(c.kind, c.n, 0)
			require.ErrorIs(t, err, c.sentinel)
		}
	}
	if fake != nil {
		require.Equal(t, cudafake.Held{}, fake.Held())
	}
}
