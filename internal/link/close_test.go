package link

import (
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// keepCopy holds a socket open, as a child process would.
func keepCopy(t *testing.T, socket any) {
	raw, err := socket.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) {
		copied, err := unix.Dup(int(fd))
		require.NoError(t, err)
		t.Cleanup(func() { CloseFiles(os.NewFile(uintptr(copied), "copy")) })
	}))
}

func TestClosingWorksDespiteCopies(t *testing.T) {
	for _, at := range [][2]string{{"tcp", "127.0.0.1:0"}, {"unix", filepath.Join(t.TempDir(), "s")}} {
		l, err := nofork.Listen(at[0], at[1])
		require.NoError(t, err)
		addr := l.Addr().String()
		far, err := nofork.Dial(t.Context(), at[0], addr)
		require.NoError(t, err)
		near, err := l.Accept()
		require.NoError(t, err)
		keepCopy(t, l)
		keepCopy(t, near)

		Adopt(near).Drop()
		require.NoError(t, far.SetDeadline(time.Now().Add(time.Minute)))
		_, err = far.Read(make([]byte, 1))
		require.ErrorIs(t, err, io.EOF)
		require.NoError(t, far.Close())

		require.NoError(t, l.Close())
		_, err = l.Accept()
		require.ErrorIs(t, err, net.ErrClosed)
		l, err = nofork.Listen(at[0], addr)
		require.NoError(t, err)
		require.NoError(t, l.Close())
	}
}
