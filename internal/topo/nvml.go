//go:build cgo

package topo

import (
	"fmt"
	"math"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// nvmlSource asks the real library, unless a test has set lib.
type nvmlSource struct{ lib nvml.Interface }

// with runs f while NVML is initialized. Any call after a failed Init would end the process.
func (s nvmlSource) with(f func(nvml.Interface) error) error {
	lib := s.lib
	if lib == nil {
		lib = nvml.New()
	}
	if ret := lib.Init(); ret != nvml.SUCCESS {
		return fmt.Errorf("NVML is unavailable: error %d", int(ret))
	}
	defer func() { _ = lib.Shutdown() }() // nothing is left to do if it fails
	return f(lib)
}

var pcieRoutes = map[nvml.GpuTopologyLevel]string{
	nvml.TOPOLOGY_INTERNAL:   ", on one board",
	nvml.TOPOLOGY_SINGLE:     ", through one switch",
	nvml.TOPOLOGY_MULTIPLE:   ", through several switches",
	nvml.TOPOLOGY_HOSTBRIDGE: ", through the CPU",
	nvml.TOPOLOGY_NODE:       ", between host bridges",
	nvml.TOPOLOGY_SYSTEM:     ", across CPU sockets",
}

var p2pFaults = map[nvml.GpuP2PStatus]string{
	nvml.P2P_STATUS_CHIPSET_NOT_SUPPORTED:      "the chipset does not support it",
	nvml.P2P_STATUS_GPU_NOT_SUPPORTED:          "the GPU does not support it",
	nvml.P2P_STATUS_IOH_TOPOLOGY_NOT_SUPPORTED: "the PCIe topology does not support it",
	nvml.P2P_STATUS_DISABLED_BY_REGKEY:         "a driver setting disables it",
	nvml.P2P_STATUS_NOT_SUPPORTED:              "it is not supported",
}

func (s nvmlSource) Between(a, b string) (link Link, err error) {
	err = s.with(func(lib nvml.Interface) error {
		var gpus [2]nvml.Device
		for i, uuid := range []string{a, b} {
			var ret nvml.Return
			if gpus[i], ret = lib.DeviceGetHandleByUUID(uuid); ret != nvml.SUCCESS {
				return fmt.Errorf("NVML does not see %s", uuid)
			}
		}
		// This covers direct links and NVSwitch alike.
		if status, ret := gpus[0].GetP2PStatus(gpus[1], nvml.P2P_CAPS_INDEX_NVLINK); ret == nvml.SUCCESS && status == nvml.P2P_STATUS_OK {
			link = Link{NVLink: true, Via: "NVLink"}
			return nil
		}
		link.Via = "PCIe"
		if level, ret := gpus[0].GetTopologyCommonAncestor(gpus[1]); ret == nvml.SUCCESS {
			link.Via += pcieRoutes[level]
		}
		if status, ret := gpus[0].GetP2PStatus(gpus[1], nvml.P2P_CAPS_INDEX_READ); ret == nvml.SUCCESS {
			link.NoPeerAccess = p2pFaults[status]
		}
		return nil
	})
	return link, err
}

// A query that fails leaves a zero, and so an unknown rate.
func (s nvmlSource) Rates(uuid string) (r Rates) {
	_ = s.with(func(lib nvml.Interface) error {
		gpu, ret := lib.DeviceGetHandleByUUID(uuid)
		if ret != nvml.SUCCESS {
			return nil
		}
		bits, _ := gpu.GetMemoryBusWidth()
		mhz, _ := gpu.GetMaxClockInfo(nvml.CLOCK_MEM)
		r.Copy = float64(bits) / 8 * float64(mhz) / 1e3 // two transfers a cycle, and a copy reads and writes

		generation, _ := gpu.GetMaxPcieLinkGeneration()
		lanes, _ := gpu.GetMaxPcieLinkWidth()
		r.PCIe = 0.985 * math.Pow(2, float64(generation-3)) * float64(lanes)
		if now, ret := gpu.GetCurrPcieLinkWidth(); ret == nvml.SUCCESS && now < lanes {
			r.Degraded = fmt.Sprintf("its PCIe link has %d of %d lanes", now, lanes)
		}

		var up, down int
		for link := range nvml.NVLINK_MAX_LINKS {
			if state, ret := gpu.GetNvLinkState(link); ret == nvml.SUCCESS && state == nvml.FEATURE_ENABLED {
				up++
			} else if ret == nvml.SUCCESS {
				down++
			}
		}
		each := 25.0
		if major, _, _ := gpu.GetCudaComputeCapability(); major >= 10 {
			each = 50
		}
		if r.NVLink = each * float64(up); up > 0 && down > 0 {
			r.Degraded = fmt.Sprintf("%d of its %d NVLinks are down", down, up+down)
		}
		return nil
	})
	return r
}
