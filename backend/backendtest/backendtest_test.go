package backendtest_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/backend/backendtest"
	"github.com/ferryxfer/ferry/memreg"
)

// These use the suite as another module would: through public packages, and with no TestMain.

func config() agent.Config { return agent.Config{Backends: []string{"shm"}} }

func TestRun(t *testing.T) {
	for name, two := range map[string]bool{"one process": false, "two processes": true} {
		t.Run(name, func(t *testing.T) {
			backendtest.Run(t, backendtest.Suite{Config: config, Backend: "shm", TwoProcesses: two})
		})
	}
}

// The agent's own DRAM stands in for storage.
func TestRunStorage(t *testing.T) {
	backendtest.RunStorage(t, backendtest.Storage{Config: config, Backend: "shm", Kind: memreg.DRAM,
		New: func(t *testing.T, size uint64) memreg.List {
			mem, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
			require.NoError(t, err)
			t.Cleanup(func() { require.NoError(t, unix.Munmap(mem)) })
			return memreg.List{Descs: []memreg.Desc{memreg.DescOf(mem)}}
		},
	})
}
