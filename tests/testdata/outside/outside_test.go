package outside

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/backendtest"
	"github.com/ferryxfer/ferry/memreg"
)

func only(d backend.Driver) func() agent.Config {
	return func() agent.Config { return agent.Config{Drivers: []backend.Driver{d}, Backends: []string{d.Name}} }
}

func TestRelay(t *testing.T) {
	backendtest.Run(t, backendtest.Suite{Config: only(Relay), Backend: Relay.Name, TwoProcesses: true})
}

func TestVolumes(t *testing.T) {
	dir, volumes := t.TempDir(), 0
	backendtest.RunStorage(t, backendtest.Storage{Config: only(Volumes(dir)), Backend: "volumes", Kind: Volume,
		New: func(_ *testing.T, size uint64) memreg.List {
			volumes++
			if err := os.WriteFile(filepath.Join(dir, strconv.Itoa(volumes)), make([]byte, size), 0o600); err != nil {
				panic(err)
			}
			return memreg.List{Kind: Volume, Descs: []memreg.Desc{{Len: size, Device: volumes}}}
		},
	})
}
