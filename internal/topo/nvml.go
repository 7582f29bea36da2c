package topo

/*
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"cmp"
	"fmt"
	"math"
	"unsafe"
)

// nvmlSource asks the driver's library, unless a test has named another.
type nvmlSource struct{ library string }

func cString(s string) *C.char { return (*C.char)(unsafe.Pointer(unsafe.StringData(s + "\x00"))) }

// with runs f while NVML is initialized, with the handles of some GPUs.
func (s nvmlSource) with(uuids []string, f func(lib unsafe.Pointer, gpus []C.gpu_handle)) error {
	var why [512]C.char
	lib := C.ferry_nvml_load(cString(cmp.Or(s.library, "libnvidia-ml.so.1")), &why[0], C.size_t(len(why)))
	if lib == nil {
		return fmt.Errorf("NVML is unavailable: %s", C.GoString(&why[0]))
	}
	if code := C.in_nvmlInit_v2(lib); code != C.NVML_SUCCESS {
		return fmt.Errorf("NVML is unavailable: error %d", int(code))
	}
	defer C.in_nvmlShutdown(lib) // NVML counts its users, so the application's session goes on
	gpus := make([]C.gpu_handle, len(uuids))
	for i, uuid := range uuids {
		if C.in_nvmlDeviceGetHandleByUUID(lib, cString(uuid), &gpus[i]) != C.NVML_SUCCESS {
			return fmt.Errorf("NVML does not see %s", uuid)
		}
	}
	f(lib, gpus)
	return nil
}

var pcieRoutes = map[C.int]string{
	C.NVML_TOPOLOGY_INTERNAL:   ", on one board",
	C.NVML_TOPOLOGY_SINGLE:     ", through one switch",
	C.NVML_TOPOLOGY_MULTIPLE:   ", through several switches",
	C.NVML_TOPOLOGY_HOSTBRIDGE: ", through the CPU",
	C.NVML_TOPOLOGY_NODE:       ", between host bridges",
	C.NVML_TOPOLOGY_SYSTEM:     ", across CPU sockets",
}

var p2pFaults = map[C.int]string{
	C.NVML_P2P_STATUS_CHIPSET_NOT_SUPPORTED:      "the chipset does not support it",
	C.NVML_P2P_STATUS_GPU_NOT_SUPPORTED:          "the GPU does not support it",
	C.NVML_P2P_STATUS_IOH_TOPOLOGY_NOT_SUPPORTED: "the PCIe topology does not support it",
	C.NVML_P2P_STATUS_DISABLED_BY_REGKEY:         "a driver setting disables it",
	C.NVML_P2P_STATUS_NOT_SUPPORTED:              "it is not supported",
}

func (s nvmlSource) Between(a, b string) (link Link, err error) {
	err = s.with([]string{a, b}, func(lib unsafe.Pointer, gpus []C.gpu_handle) {
		var status, level C.int
		// This covers direct links and NVSwitch alike.
		if C.in_nvmlDeviceGetP2PStatus(lib, gpus[0], gpus[1], C.NVML_P2P_CAPS_INDEX_NVLINK, &status) == C.NVML_SUCCESS && status == C.NVML_P2P_STATUS_OK {
			link = Link{NVLink: true, Via: "NVLink"}
			return
		}
		link.Via = "PCIe"
		if C.in_nvmlDeviceGetTopologyCommonAncestor(lib, gpus[0], gpus[1], &level) == C.NVML_SUCCESS {
			link.Via += pcieRoutes[level]
		}
		if C.in_nvmlDeviceGetP2PStatus(lib, gpus[0], gpus[1], C.NVML_P2P_CAPS_INDEX_READ, &status) == C.NVML_SUCCESS {
			link.NoPeerAccess = p2pFaults[status]
		}
	})
	return link, err
}

// A query that fails leaves a zero, and so an unknown rate.
func (s nvmlSource) Rates(uuid string) (r Rates) {
	_ = s.with([]string{uuid}, func(lib unsafe.Pointer, gpus []C.gpu_handle) {
		gpu := gpus[0]
		var bits, mhz C.uint
		C.in_nvmlDeviceGetMemoryBusWidth(lib, gpu, &bits)
		C.in_nvmlDeviceGetMaxClockInfo(lib, gpu, C.NVML_CLOCK_MEM, &mhz)
		r.Copy = float64(bits) / 8 * float64(mhz) / 1e3 // two transfers a cycle, and a copy reads and writes

		var generation, lanes, now C.uint
		C.in_nvmlDeviceGetMaxPcieLinkGeneration(lib, gpu, &generation)
		C.in_nvmlDeviceGetMaxPcieLinkWidth(lib, gpu, &lanes)
		r.PCIe = 0.985 * math.Pow(2, float64(generation)-3) * float64(lanes)
		if C.in_nvmlDeviceGetCurrPcieLinkWidth(lib, gpu, &now) == C.NVML_SUCCESS && now < lanes {
			r.Degraded = fmt.Sprintf("its PCIe link has %d of %d lanes", now, lanes)
		}

		var up, down int
		var state, major, minor C.int
		for link := range C.uint(C.NVML_NVLINK_MAX_LINKS) {
			if code := C.in_nvmlDeviceGetNvLinkState(lib, gpu, link, &state); code == C.NVML_SUCCESS && state == C.NVML_FEATURE_ENABLED {
				up++
			} else if code == C.NVML_SUCCESS {
				down++
			}
		}
		each := 25.0
		if C.in_nvmlDeviceGetCudaComputeCapability(lib, gpu, &major, &minor); major >= 10 {
			each = 50
		}
		if r.NVLink = each * float64(up); up > 0 && down > 0 {
			r.Degraded = fmt.Sprintf("%d of its %d NVLinks are down", down, up+down)
		}
	})
	return r
}
