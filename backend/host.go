package backend

import (
	"os"
	"time"

	"github.com/ferryxfer/ferry/backend/internal/gpu"
	"github.com/ferryxfer/ferry/backend/internal/staging"
	"github.com/ferryxfer/ferry/memreg"
)

// Host is what the backends of one agent share.
type Host struct {
	// Timeout is how long a transfer may go without progress.
	Timeout time.Duration
	// Named lists the backends that Config.Backends asks for.
	Named   []string
	GPUs    *gpu.Engine
	Staging *staging.Pool
}

// MinStaging is the least staging memory that a Host works with.
const MinStaging = 4 * staging.BufferSize

// NewHost allocates nothing, and touches no GPU, until something needs it.
func NewHost(timeout time.Duration, named []string, stagingBytes uint64) *Host {
	return &Host{Timeout: timeout, Named: named, GPUs: new(gpu.Engine), Staging: staging.NewPool(stagingBytes)}
}

// Close is called after the backends are closed.
func (h *Host) Close() {
	h.Staging.Close()
	h.GPUs.Close()
}

type sharedFile struct{}

// Share marks r as memory that peers can map through f.
func Share(r *memreg.Region, f *os.File) {
	r.Shared = true
	r.Keep(sharedFile{}, f, nil)
}

// SharedFile returns the file given to Share, or nil.
func SharedFile(r *memreg.Region) *os.File {
	f, _ := r.Kept(sharedFile{}).(*os.File)
	return f
}
