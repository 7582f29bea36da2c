// Package ucx moves memory between hosts by RDMA, through UCX.
//
// Large blocks go as puts and gets, straight between the registered regions,
// with GPUDirect for VRAM. Small blocks, and VRAM that the NIC cannot reach, are
// packed into a window and scattered by the owner.
//
// UCX's own TCP transport checks no addresses, so it is used only by an agent
// that names this backend in Config.Backends.
package ucx

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/topo"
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

// Probe says why the backend cannot run here. Unless the backend is named, it
// needs an RDMA device, and leaves loading UCX to the first peer on another host.
func Probe(named bool) error {
	if named {
		_, err := Version()
		return err
	}
	if len(topo.NICs(sysfs)) == 0 {
		return backend.Expected("this host has no active RDMA device")
	}
	return nil
}
