// The part of the CUDA driver's ABI that ferry uses, declared here so that a
// build needs no toolkit. TestDeclarations compares it with the real cuda.h.
#ifndef FERRY_CUDA_ABI_H
#define FERRY_CUDA_ABI_H

#include <stddef.h>
#include <stdint.h>

typedef uintptr_t handle; // any of the driver's opaque pointers
typedef uint64_t u64;

typedef struct { char bytes[64]; } ipc_handle;
typedef struct { int type, id; } mem_location;
typedef struct { mem_location location; int flags; } access_desc;
typedef struct { int type, requestedHandleTypes; mem_location location; void *win32HandleMetaData;
                 unsigned char compressionType, gpuDirectRDMACapable, reserved[6]; } chunk_prop;
typedef struct { unsigned numDevices; size_t size; u64 handleTypes, flags; } multicast_prop;

#define FERRY_CUDA_CONSTANTS(X) \
  X(CUDA_ERROR_NOT_READY, 600) \
  X(CUDA_ERROR_NOT_SUPPORTED, 801) \
  X(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704) \
  X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110) \
  X(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 132) \
  X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16) \
  X(CU_EVENT_DISABLE_TIMING, 2) \
  X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1) \
  X(CU_MEMHOSTALLOC_DEVICEMAP, 2) \
  X(CU_MEMHOSTALLOC_PORTABLE, 1) \
  X(CU_MEMHOSTREGISTER_DEVICEMAP, 2) \
  X(CU_MEMHOSTREGISTER_PORTABLE, 1) \
  X(CU_MEMORYTYPE_DEVICE, 2) \
  X(CU_MEMORYTYPE_HOST, 1) \
  X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3) \
  X(CU_MEM_ALLOCATION_TYPE_PINNED, 1) \
  X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1) \
  X(CU_MEM_LOCATION_TYPE_DEVICE, 1) \
  X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7) \
  X(CU_POINTER_ATTRIBUTE_CONTEXT, 1) \
  X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
  X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10) \
  X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
  X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12) \
  X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11) \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2) \
  X(CU_STREAM_NON_BLOCKING, 1) \
  X(CU_STREAM_WAIT_VALUE_GEQ, 0)

// X(symbol, (parameters), (arguments))
#define FERRY_CUDA_FUNCTIONS(X) \
  X(cuInit, (unsigned flags), (flags)) \
  X(cuGetErrorName, (int code, const char **name), (code, name)) \
  X(cuDeviceGetCount, (int *n), (n)) \
  X(cuDeviceGetName, (char *name, int n, int dev), (name, n, dev)) \
  X(cuDeviceGetPCIBusId, (char *id, int n, int dev), (id, n, dev)) \
  X(cuDeviceGetUuid_v2, (void *uuid, int dev), (uuid, dev)) \
  X(cuDeviceGetAttribute, (int *v, int attr, int dev), (v, attr, dev)) \
  X(cuDeviceCanAccessPeer, (int *can, int dev, int peer), (can, dev, peer)) \
  X(cuDevicePrimaryCtxRetain, (handle *c, int dev), (c, dev)) \
  X(cuDevicePrimaryCtxGetState, (int dev, unsigned *flags, int *active), (dev, flags, active)) \
  X(cuThreadExchangeStreamCaptureMode, (int *mode), (mode)) \
  X(cuCtxPushCurrent_v2, (handle c), (c)) \
  X(cuCtxPopCurrent_v2, (handle *c), (c)) \
  X(cuCtxEnablePeerAccess, (handle peer, unsigned flags), (peer, flags)) \
  X(cuCtxGetStreamPriorityRange, (int *least, int *greatest), (least, greatest)) \
  X(cuMemAlloc_v2, (u64 *p, size_t n), (p, n)) \
  X(cuMemFree_v2, (u64 p), (p)) \
  X(cuMemGetInfo_v2, (size_t *available, size_t *total), (available, total)) \
  X(cuMemGetAddressRange_v2, (u64 *base, size_t *n, u64 p), (base, n, p)) \
  X(cuPointerGetAttributes, (unsigned n, int *attrs, void **out, u64 p), (n, attrs, out, p)) \
  X(cuMemHostAlloc, (handle *p, size_t n, unsigned flags), (p, n, flags)) \
  X(cuMemFreeHost, (handle p), (p)) \
  X(cuMemHostRegister_v2, (handle p, size_t n, unsigned flags), (p, n, flags)) \
  X(cuMemHostUnregister, (handle p), (p)) \
  X(cuIpcGetMemHandle, (ipc_handle *h, u64 p), (h, p)) \
  X(cuIpcOpenMemHandle_v2, (u64 *p, ipc_handle h, unsigned flags), (p, h, flags)) \
  X(cuIpcCloseMemHandle, (u64 p), (p)) \
  X(cuMemAddressReserve, (u64 *p, size_t n, size_t align, u64 hint, u64 flags), (p, n, align, hint, flags)) \
  X(cuMemAddressFree, (u64 p, size_t n), (p, n)) \
  X(cuMemCreate, (u64 *h, size_t n, const chunk_prop *prop, u64 flags), (h, n, prop, flags)) \
  X(cuMemRetainAllocationHandle, (u64 *h, handle p), (h, p)) \
  X(cuMemRelease, (u64 h), (h)) \
  X(cuMemExportToShareableHandle, (void *fd, u64 h, int type, u64 flags), (fd, h, type, flags)) \
  X(cuMemImportFromShareableHandle, (u64 *h, handle fd, int type), (h, fd, type)) \
  X(cuMemMap, (u64 p, size_t n, size_t offset, u64 h, u64 flags), (p, n, offset, h, flags)) \
  X(cuMemUnmap, (u64 p, size_t n), (p, n)) \
  X(cuMemSetAccess, (u64 p, size_t n, const access_desc *d, size_t count), (p, n, d, count)) \
  X(cuMulticastCreate, (u64 *h, const multicast_prop *prop), (h, prop)) \
  X(cuMulticastAddDevice, (u64 h, int dev), (h, dev)) \
  X(cuMulticastBindAddr, (u64 h, size_t offset, u64 p, size_t n, u64 flags), (h, offset, p, n, flags)) \
  X(cuMulticastUnbind, (u64 h, int dev, size_t offset, size_t n), (h, dev, offset, n)) \
  X(cuModuleLoadData, (handle *m, const void *image), (m, image)) \
  X(cuModuleGetFunction, (handle *f, handle m, const char *name), (f, m, name)) \
  X(cuLaunchKernel, (handle f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, \
                     unsigned shared, handle s, void **params, void **extra), \
                    (f, gx, gy, gz, bx, by, bz, shared, s, params, extra)) \
  X(cuMemcpyAsync, (u64 dst, u64 src, size_t n, handle s), (dst, src, n, s)) \
  X(cuMemcpyPeerAsync, (u64 dst, handle dc, u64 src, handle sc, size_t n, handle s), (dst, dc, src, sc, n, s)) \
  X(cuStreamCreateWithPriority, (handle *s, unsigned flags, int priority), (s, flags, priority)) \
  X(cuStreamDestroy_v2, (handle s), (s)) \
  X(cuStreamGetCtx, (handle s, handle *c), (s, c)) \
  X(cuStreamIsCapturing, (handle s, int *status), (s, status)) \
  X(cuStreamWaitEvent, (handle s, handle e, unsigned flags), (s, e, flags)) \
  X(cuStreamQuery, (handle s), (s)) \
  X(cuStreamSynchronize, (handle s), (s)) \
  X(cuStreamWaitValue32_v2, (handle s, u64 p, uint32_t v, unsigned flags), (s, p, v, flags)) \
  X(cuStreamWriteValue32_v2, (handle s, u64 p, uint32_t v, unsigned flags), (s, p, v, flags)) \
  X(cuEventCreate, (handle *e, unsigned flags), (e, flags)) \
  X(cuEventRecord, (handle e, handle s), (e, s)) \
  X(cuEventQuery, (handle e), (e)) \
  X(cuEventDestroy_v2, (handle e), (e))

#endif
