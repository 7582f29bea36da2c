package backend

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
)

// Region is one registration: an agent's own, or its view of a peer's. The
// exported fields do not change once a request can use it.
type Region struct {
	memreg.Desc
	Kind memreg.Kind
	// Shared marks DRAM from Alloc, which peers on the host can map. Its owner has the File.
	Shared bool
	File   *os.File
	// Gen tells the region from every other that its agent ever registers,
	// at this address or any other. Later regions have higher numbers.
	Gen   uint64
	Label string
	// GPU is the UUID of the device that holds VRAM.
	GPU string

	mu sync.Mutex // held to replace attachments, which are read without it
	// attachments is a copy-on-write list, oldest first.
	attachments atomic.Pointer[[]attachment]
}

// attachment is a Cache's entry for a region, or only something to release.
type attachment struct {
	cache   *cacheKey
	value   any // of the Cache's type
	failure Backoff
	release func()
}

func (r *Region) String() string { return fmt.Sprintf("%v %v", r.Kind, r.Desc) }

// Bytes is the n bytes at addr of one of this process's own DRAM regions. It is nil if they are not all inside it.
func (r *Region) Bytes(addr, n uint64) []byte {
	if r.Kind != memreg.DRAM || !r.Contains(addr, n) {
		return nil
	}
	return hostmem.Bytes(addr, n)
}

func (r *Region) attached() []attachment {
	if all := r.attachments.Load(); all != nil {
		return *all
	}
	return nil
}

func (r *Region) find(cache *cacheKey) *attachment {
	all := r.attached()
	for i := range all {
		if all[i].cache == cache {
			return &all[i]
		}
	}
	return nil
}

// attach adds a, in place of any earlier entry of its cache. It needs r.mu.
func (r *Region) attach(a attachment) {
	all := slices.DeleteFunc(slices.Clone(r.attached()), func(old attachment) bool { return a.cache != nil && old.cache == a.cache })
	r.attachments.Store(new(append(all, a)))
}

// OnRelease makes Release call f, which may not attach anything to the region.
func (r *Region) OnRelease(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.attach(attachment{release: f})
}

// NeedsRelease reports whether Release has anything to call.
func (r *Region) NeedsRelease() bool {
	return slices.ContainsFunc(r.attached(), func(a attachment) bool { return a.release != nil })
}

// Release empties every Cache of the region, and frees what they held, newest
// first. The agent calls it when no transfer is using the region: at
// deregistration, and for a peer's region also when the link goes down.
func (r *Region) Release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := r.attached()
	r.attachments.Store(nil)
	for _, a := range slices.Backward(all) {
		if a.release != nil {
			a.release()
		}
	}
}
