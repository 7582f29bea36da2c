package share

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/xfer"
)

func mapped(t testing.TB, n int) []byte {
	b, err := hostmem.Map(uint64(n))
	require.NoError(t, err)
	t.Cleanup(func() { hostmem.Unmap(b) })
	_, _ = rand.NewChaCha8([32]byte{byte(rand.Int())}).Read(b)
	return b
}

// blocks scatters count blocks over local and, unless packed is set, over remote.
func blocks(t testing.TB, size, count int, packed bool) (local, remote []byte, segs []backend.Segment) {
	local, remote = mapped(t, 2*size*count), mapped(t, 2*size*count)
	places := rand.Perm(count)
	for i, from := range rand.Perm(count) {
		to := 2 * places[i]
		if packed {
			to = i
		}
		segs = append(segs, backend.Segment{Local: hostmem.Addr(local[2*from*size:]), Remote: hostmem.Addr(remote[to*size:]), Len: uint64(size)})
	}
	return local, remote, segs
}

func TestKernelCopiesLikeMemmove(t *testing.T) {
	for _, shape := range [][2]int{{1, 1}, {7, 3000}, {512, batchSegments + 1}, {bounceBelow + 1, 300}, {1 << 20, 2}} {
		for _, packed := range []bool{false, true} {
			for _, e := range []Exposure{LocalSide, BothSides} {
				for _, op := range []xfer.Op{xfer.Write, xfer.Read} {
					local, remote, segs := blocks(t, shape[0], shape[1], packed)
					wantLocal, wantRemote := slices.Clone(local), slices.Clone(remote)
					for i, s := range segs {
						l, r := wantLocal[s.Local-hostmem.Addr(local):][:s.Len], wantRemote[s.Remote-hostmem.Addr(remote):][:s.Len]
						if op == xfer.Write {
							copy(r, l)
						} else {
							copy(l, r)
						}
						segs[i].Remote, segs[i].R = s.Remote-99, 1
					}
					require.NoError(t, e.copyInKernel(op, segs, []uint64{0, 99}))
					require.True(t, slices.Equal(wantLocal, local) && slices.Equal(wantRemote, remote), "%v %v %v %v", shape, packed, e, op)

					require.NoError(t, unix.Mprotect(local[(len(local)/2-1)&^(unix.Getpagesize()-1):], unix.PROT_NONE))
					require.ErrorIs(t, e.copyInKernel(op, segs, []uint64{0, 99}), hostmem.ErrFault)
				}
			}
		}
	}
}

// BenchmarkCopy compares the ways to copy, in chunks as the backends cut them.
func BenchmarkCopy(b *testing.B) {
	for _, shape := range [][2]int{{64, 1}, {4 << 10, 1}, {512, 16384}, {2 << 10, 16384}, {4 << 10, 16384}, {32 << 10, 4096}} {
		for _, packed := range []bool{true, false} {
			_, _, segs := blocks(b, shape[0], shape[1], packed)
			for _, way := range []struct {
				name string
				copy func(xfer.Op, []backend.Segment, []uint64) error
			}{{"unchecked", Neither.Copy}, {"guarded", LocalSide.Copy}, {"kernel", LocalSide.copyInKernel}, {"kernel-both", BothSides.copyInKernel}} {
				b.Run(fmt.Sprintf("%dx%d/packed=%v/%s", shape[0], shape[1], packed, way.name), func(b *testing.B) {
					b.SetBytes(int64(shape[0] * shape[1]))
					for b.Loop() {
						for chunk := range slices.Chunk(segs, 256<<10/shape[0]) {
							if err := way.copy(xfer.Write, chunk, nil); err != nil {
								b.Fatal(err)
							}
						}
					}
				})
			}
		}
	}
}
