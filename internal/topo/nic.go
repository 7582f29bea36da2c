package topo

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// NIC is an active port of an RDMA device.
type NIC struct {
	Name string  `json:"name"` // as UCX spells it: mlx5_0:1
	GBps float64 `json:"GBps"`
	path string  // its place in the device tree
}

func read(parts ...string) string {
	text, _ := os.ReadFile(filepath.Join(parts...)) // a missing attribute reads as empty
	return strings.TrimSpace(string(text))
}

// NICs lists the RDMA ports under a sysfs mount that are up.
func NICs(sysfs string) (nics []NIC) {
	class := filepath.Join(sysfs, "class", "infiniband")
	devices, _ := os.ReadDir(class) // without the directory there are none
	for _, device := range devices {
		dir := filepath.Join(class, device.Name())
		ports, _ := os.ReadDir(filepath.Join(dir, "ports"))
		path, _ := filepath.EvalSymlinks(filepath.Join(dir, "device"))
		for _, port := range ports {
			if strings.HasSuffix(read(dir, "ports", port.Name(), "state"), " ACTIVE") {
				var gigabits float64
				_, _ = fmt.Sscan(read(dir, "ports", port.Name(), "rate"), &gigabits) // zero is unknown
				nics = append(nics, NIC{device.Name() + ":" + port.Name(), gigabits / 8, path})
			}
		}
	}
	return nics
}

// closeness ranks two devices: by the PCIe bridges that they share, and then by NUMA node.
func closeness(a, b string) int {
	x, y := strings.Split(a, "/"), strings.Split(b, "/")
	shared := 0
	for shared < min(len(x), len(y)) && x[shared] == y[shared] {
		shared++
	}
	if read(a, "numa_node") == read(b, "numa_node") {
		return 2*shared + 1
	}
	return 2 * shared
}

// Nearest returns the NICs that are closest to any of the GPUs, which are given
// by PCI address. With no GPU, or none that sysfs knows, it returns them all.
func Nearest(sysfs string, nics []NIC, gpus []string) []NIC {
	near := make([]bool, len(nics))
	for _, gpu := range gpus {
		path, err := filepath.EvalSymlinks(filepath.Join(sysfs, "bus", "pci", "devices", strings.ToLower(gpu)))
		if err != nil || gpu == "" || len(nics) == 0 {
			continue
		}
		scores := make([]int, len(nics))
		for i, nic := range nics {
			scores[i] = closeness(path, nic.path)
		}
		for i, score := range scores {
			near[i] = near[i] || score == slices.Max(scores)
		}
	}
	var chosen []NIC
	for i, nic := range nics {
		if near[i] || !slices.Contains(near, true) {
			chosen = append(chosen, nic)
		}
	}
	return chosen
}
