// Package ucx moves memory between hosts by RDMA, through UCX.
//
// Large blocks go as puts and gets, straight between the registered regions,
// with GPUDirect for VRAM. Small blocks, and VRAM that the NIC cannot reach, are
// packed into a window and scattered by the owner.
//
// UCX's own TCP transport checks no addresses, so it runs only on loopback, for
// testing, and only in an agent that names this backend in Config.Backends.
package ucx

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/topo"
	"github.com/ferryxfer/ferry/memreg"
)

// Name selects this backend in Config.Backends.
const Name = "ucx"

const sysfs = "/sys"

// CheckLockLimit fails if there is a limit on locked memory, the usual cause of a failure to set up RDMA.
func CheckLockLimit() error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return nil
	}
	return fmt.Errorf("RDMA locks memory, and the limit is %d KiB: set `ulimit -l unlimited`, or grant CAP_IPC_LOCK", limit.Cur>>10)
}

// Driver describes the backend. Unless Config.Backends names it, loading UCX waits for the first peer on another host.
func Driver(host *resources.Host) backend.Driver {
	return backend.Driver{Name: Name, Serves: backend.Pairs(memreg.DRAM, memreg.VRAM), Open: func(env backend.Env) (backend.Backend, error) {
		if slices.Contains(env.Named, Name) {
			if _, err := Version(); err != nil {
				return nil, err
			}
		}
		emulated := emulates(env.Named, topo.NICs(sysfs), os.Getenv)
		if err := CheckDevices(); err != nil && !emulated {
			return nil, err
		}
		return open(host, emulated)
	}}
}

// CheckDevices fails if this host has no RDMA device to use.
func CheckDevices() error {
	if len(topo.NICs(sysfs)) == 0 {
		return errNoDevice
	}
	return nil
}
