// A stand-in for libnvidia-ml.so.1, with the GPUs "a" and "b". It aborts on any
// call outside a session, and on a session that was left open.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef INIT
#define INIT 0
#endif
#ifndef NVLINK_STATUS
#define NVLINK_STATUS 0
#endif
#ifndef LANES
#define LANES 16
#endif

static int sessions;

static void need(int condition) {
  if (!condition) abort();
}

static int answer(uintptr_t gpu, int *out, int value) {
  need(sessions && (gpu == 'a' || gpu == 'b'));
  *out = value;
  return 0;
}

int nvmlInit_v2(void) {
  need(!sessions);
  sessions = !INIT;
  return INIT;
}

int nvmlShutdown(void) {
  need(sessions--);
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *gpu) {
  need(sessions);
  *gpu = uuid[0];
  return strcmp(uuid, "a") && strcmp(uuid, "b") ? 6 : 0;
}

int nvmlDeviceGetP2PStatus(uintptr_t a, uintptr_t b, int index, int *out) {
  need(a != b);
  return answer(b, out, index == 2 ? NVLINK_STATUS : 1);
}

int nvmlDeviceGetTopologyCommonAncestor(uintptr_t a, uintptr_t b, int *out) { return answer(b, out, 50); }
int nvmlDeviceGetMaxClockInfo(uintptr_t gpu, int clock, int *out) { return answer(gpu, out, clock == 2 ? 2500 : 1); }
int nvmlDeviceGetMaxPcieLinkGeneration(uintptr_t gpu, int *out) { return answer(gpu, out, 5); }
int nvmlDeviceGetMaxPcieLinkWidth(uintptr_t gpu, int *out) { return answer(gpu, out, 16); }
int nvmlDeviceGetCurrPcieLinkWidth(uintptr_t gpu, int *out) { return answer(gpu, out, LANES); }
int nvmlDeviceGetCudaComputeCapability(uintptr_t gpu, int *major, int *minor) { return answer(gpu, major, 9) | answer(gpu, minor, 0); }

#ifndef OLD
int nvmlDeviceGetMemoryBusWidth(uintptr_t gpu, int *out) { return answer(gpu, out, 5120); }
int nvmlDeviceGetNvLinkState(uintptr_t gpu, unsigned link, int *out) { return answer(gpu, out, link >= 2); }
#endif
