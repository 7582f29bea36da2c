// The part of NVML's ABI that ferry uses, declared here so that a build needs
// no toolkit. TestDeclarations compares it with the real nvml.h.
#ifndef FERRY_NVML_ABI_H
#define FERRY_NVML_ABI_H

#include <stdint.h>

typedef uintptr_t gpu_handle;

#define FERRY_NVML_CONSTANTS(X) \
  X(NVML_SUCCESS, 0) \
  X(NVML_ERROR_FUNCTION_NOT_FOUND, 13) \
  X(NVML_CLOCK_MEM, 2) \
  X(NVML_FEATURE_ENABLED, 1) \
  X(NVML_NVLINK_MAX_LINKS, 18) \
  X(NVML_P2P_CAPS_INDEX_READ, 0) \
  X(NVML_P2P_CAPS_INDEX_NVLINK, 2) \
  X(NVML_P2P_STATUS_OK, 0) \
  X(NVML_P2P_STATUS_CHIPSET_NOT_SUPPORTED, 1) \
  X(NVML_P2P_STATUS_GPU_NOT_SUPPORTED, 2) \
  X(NVML_P2P_STATUS_IOH_TOPOLOGY_NOT_SUPPORTED, 3) \
  X(NVML_P2P_STATUS_DISABLED_BY_REGKEY, 4) \
  X(NVML_P2P_STATUS_NOT_SUPPORTED, 5) \
  X(NVML_TOPOLOGY_INTERNAL, 0) \
  X(NVML_TOPOLOGY_SINGLE, 10) \
  X(NVML_TOPOLOGY_MULTIPLE, 20) \
  X(NVML_TOPOLOGY_HOSTBRIDGE, 30) \
  X(NVML_TOPOLOGY_NODE, 40) \
  X(NVML_TOPOLOGY_SYSTEM, 50)

// X(symbol, (parameters), (arguments))
#define FERRY_NVML_FUNCTIONS(X) \
  X(nvmlInit_v2, (), ()) \
  X(nvmlShutdown, (), ()) \
  X(nvmlDeviceGetHandleByUUID, (const char *uuid, gpu_handle *gpu), (uuid, gpu)) \
  X(nvmlDeviceGetP2PStatus, (gpu_handle a, gpu_handle b, int index, int *status), (a, b, index, status)) \
  X(nvmlDeviceGetTopologyCommonAncestor, (gpu_handle a, gpu_handle b, int *level), (a, b, level)) \
  X(nvmlDeviceGetMemoryBusWidth, (gpu_handle gpu, unsigned *bits), (gpu, bits)) \
  X(nvmlDeviceGetMaxClockInfo, (gpu_handle gpu, int clock, unsigned *mhz), (gpu, clock, mhz)) \
  X(nvmlDeviceGetMaxPcieLinkGeneration, (gpu_handle gpu, unsigned *generation), (gpu, generation)) \
  X(nvmlDeviceGetMaxPcieLinkWidth, (gpu_handle gpu, unsigned *lanes), (gpu, lanes)) \
  X(nvmlDeviceGetCurrPcieLinkWidth, (gpu_handle gpu, unsigned *lanes), (gpu, lanes)) \
  X(nvmlDeviceGetNvLinkState, (gpu_handle gpu, unsigned link, int *state), (gpu, link, state)) \
  X(nvmlDeviceGetCudaComputeCapability, (gpu_handle gpu, int *major, int *minor), (gpu, major, minor))

#endif
