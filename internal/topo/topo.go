// Package topo tells how two GPUs of this host are connected.
package topo

import "sync"

// Link is the connection between two GPUs.
type Link struct {
	NVLink bool
	// Via names it, for example "NVLink" or "PCIe, across CPU sockets".
	Via string
	// NoPeerAccess is NVML's reason, if it has one, why the GPUs cannot address each other.
	NoPeerAccess string
}

// Source answers questions about GPUs, which it knows by UUID.
type Source interface {
	Between(a, b string) (Link, error)
}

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
