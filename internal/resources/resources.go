// Package resources holds what the built-in backends of one agent share.
package resources

import (
	"time"

	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/internal/staging"
)

// Host is one agent's streams and staging memory.
type Host struct {
	// Timeout is how long a transfer may go without progress.
	Timeout time.Duration
	GPUs    *gpu.Engine
	Staging *staging.Pool
}

// New allocates nothing, and touches no GPU, until something needs it.
func New(timeout time.Duration, stagingBytes uint64) *Host {
	return &Host{Timeout: timeout, GPUs: new(gpu.Engine), Staging: staging.NewPool(stagingBytes)}
}

// Close is called after the backends are closed.
func (h *Host) Close() {
	h.Staging.Close()
	h.GPUs.Close()
}
