package hostmem

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestGuardWorksOnlyWithTheRuntimesHandlers(t *testing.T) {
	type action [4]uintptr // the handler and the flags come first
	swap := func(signal unix.Signal, next *action) (old action) {
		_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(next)), uintptr(unsafe.Pointer(&old)), 8, 0, 0)
		require.Zero(t, errno)
		time.Sleep(noLasts)
		return old
	}
	for _, signal := range []unix.Signal{unix.SIGSEGV, unix.SIGBUS} {
		ours := swap(signal, nil)
		for _, foreign := range []action{{0, ours[1]}, {8, ours[1]}, {ours[0], 0}} {
			swap(signal, &foreign)
			goHandler.Store(0)
			assert.False(t, GuardWorks(), "%v, before the runtime's was seen", signal)
			swap(signal, &ours)
			assert.True(t, GuardWorks())
			swap(signal, &foreign)
			assert.False(t, GuardWorks(), signal)
			swap(signal, &ours)
		}
	}
}

func TestMappingsStayOutOfTheApplicationsHoles(t *testing.T) {
	const n = 1 << 20
	hole, err := unix.Mmap(-1, 0, n, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	require.NoError(t, unix.Munmap(hole))
	mem, err := Map(n)
	require.NoError(t, err)
	defer Unmap(mem)
	assert.True(t, Addr(mem)+n <= Addr(hole) || Addr(hole)+n <= Addr(mem))
}

func TestCopyThroughPipe(t *testing.T) {
	const n = 1 << 20
	mem, err := Map(2 * n)
	require.NoError(t, err)
	defer Unmap(mem)
	src, dst := mem[:n], mem[n:]
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	cut := func(b []byte, size int) (list []Range) {
		for part := range slices.Chunk(b, size) {
			list = append(list, Range{Addr(part), uint64(len(part))})
		}
		return list
	}
	require.NoError(t, copyThroughPipe(cut(dst, 1031), cut(src, 100_003)))
	assert.True(t, slices.Equal(src, dst))

	require.NoError(t, unix.Mprotect(dst[n/2:], unix.PROT_READ))
	require.ErrorIs(t, copyThroughPipe(cut(dst, 1031), cut(src, n)), ErrFault)
	require.NoError(t, unix.Mprotect(dst[n/2:], unix.PROT_NONE))
	require.ErrorIs(t, copyThroughPipe(cut(src, n), cut(dst, 1031)), ErrFault)
}
