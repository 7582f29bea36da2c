//go:build cgo

#include "shim.h"

#include <dlfcn.h>
#include <stdio.h>

#define X(name, params, args) static int(*name) params;
FERRY_CUDA_FUNCTIONS(X)
#undef X

int ferry_cuda_enter(handle context, int *mode) {
  int err = context ? cuCtxPushCurrent_v2(context) : 0;
  *mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  if (!err) cuThreadExchangeStreamCaptureMode(mode);
  return err;
}

void ferry_cuda_leave(handle context, int mode) {
  if (mode != CU_STREAM_CAPTURE_MODE_RELAXED) cuThreadExchangeStreamCaptureMode(&mode);
  if (context) cuCtxPopCurrent_v2(&context);
}

#define X(name, params, args)                          \
  int in_##name(handle context, UNPACK params) {       \
    if (!name) return CUDA_ERROR_NOT_SUPPORTED;        \
    int was, err = ferry_cuda_enter(context, &was);    \
    if (err) return err;                               \
    err = name args;                                   \
    ferry_cuda_leave(context, was);                    \
    return err;                                        \
  }
FERRY_CUDA_FUNCTIONS(X)
#undef X

int ferry_cuda_load(char *why, size_t n) {
  void *lib = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
#define X(name, params, args) name = dlsym(lib, #name);
  if (lib) { FERRY_CUDA_FUNCTIONS(X) }
#undef X
  // Only multicast is newer than this, and it may be missing.
  if (lib && dlsym(lib, "cuStreamWriteValue32_v2")) return 0;
  snprintf(why, n, "%s", dlerror());
  return -1;
}

int ferry_cuda_pointer(u64 p, pointer_info *info) {
  int attrs[] = {CU_POINTER_ATTRIBUTE_CONTEXT,     CU_POINTER_ATTRIBUTE_BUFFER_ID,
                 CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                 CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                 CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void *out[] = {&info->context, &info->id, &info->base, &info->size, &info->type, &info->legacy_ipc, &info->device};
  return in_cuPointerGetAttributes(0, sizeof attrs / sizeof *attrs, attrs, out, p);
}

u64 ferry_cuda_identity(u64 p) {
  u64 id = 0;
  int attr = CU_POINTER_ATTRIBUTE_BUFFER_ID;
  void *out = &id;
  return in_cuPointerGetAttributes(0, 1, &attr, &out, p) ? 0 : id;
}

int ferry_cuda_launch(handle context, handle f, unsigned blocks, unsigned threads, handle s, char *args) {
  return in_cuLaunchKernel(context, f, blocks, 1, 1, threads, 1, 1, 0, s, (void **)&args, NULL);
}
