package cuda

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEntryKeepsEveryLengthAndAddress(t *testing.T) {
	const last = 1<<56 - 1
	rng := rand.New(rand.NewPCG(1, 1))
	for n := range uint64(64 << 10) {
		for _, p := range []Piece{{rng.Uint64N(last), rng.Uint64N(last), n}, {last, last, n}, {0, 0, n}} {
			var e Entry
			if e.Set(p.Src, p.Dst, n); e.Piece(false) != p || e.Piece(true) != (Piece{p.Dst, p.Src, n}) {
				require.Failf(t, "changed", "%x became %x", p, e.Piece(false))
			}
		}
	}
}
