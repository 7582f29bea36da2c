// Package topo tells how two GPUs of this host are connected.
package topo

import "sync"

// Link is the connection between two GPUs.
type Link struct {
	NVLink bool `json:"nvlink"`
	// Via names it, for example "NVLink" or "PCIe, across CPU sockets".
	Via string `json:"via"`
	// NoPeerAccess is NVML's reason, if it has one, why the GPUs cannot address each other.
	NoPeerAccess string `json:"no_peer_access,omitempty"`
}

// Source answers questions about GPUs, which it knows by UUID.
type Source interface {
	Between(a, b string) (Link, error)
	Rates(uuid string) Rates
}

// Rates is what a GPU's hardware can move one way, in GB/s. Zero is unknown.
type Rates struct {
	Copy   float64 `json:"copy_GBps"` // within its own memory
	NVLink float64 `json:"nvlink_GBps"`
	PCIe   float64 `json:"pcie_GBps"`
	// Degraded is set if the GPU has fewer PCIe lanes or NVLinks up than it should.
	Degraded string `json:"degraded,omitempty"`
}

// RatesOf describes a GPU.
func RatesOf(uuid string) Rates { return source.Rates(uuid) }

var (
	source Source = nvmlSource{}
	cache  sync.Map
)

// Use replaces NVML. Tests call it before anything else uses the package.
func Use(s Source) { source = s }

// Between describes the link between two different GPUs. It works for GPUs
// that CUDA_VISIBLE_DEVICES hides.
func Between(a, b string) Link {
	key := [2]string{a, b}
	if link, ok := cache.Load(key); ok {
		return link.(Link)
	}
	link, err := source.Between(a, b)
	if err != nil {
		// Assume the faster link: sizing for it costs a few more SMs, never bandwidth.
		link = Link{NVLink: true, Via: "a link of unknown type (" + err.Error() + ")"}
	}
	cache.Store(key, link)
	return link
}
