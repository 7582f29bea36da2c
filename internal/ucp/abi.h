// The part of UCP's ABI that ferry uses, declared here so that a build needs no
// UCX. It is the same from 1.13 to 1.22: UCP only appends fields, and reads those
// that field_mask names. TestDeclarations compares it with the real ucp.h.
#ifndef FERRY_UCP_ABI_H
#define FERRY_UCP_ABI_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef uintptr_t handle; // any of UCP's opaque pointers
typedef uint64_t u64;
typedef int8_t status;
typedef intptr_t pending; // 0, a negative status, or a request

typedef struct { u64 field_mask, features, unused[4]; int mt_workers_shared; u64 tail[8]; } context_params;
typedef struct { u64 field_mask, unused[2], memory_types, tail[16]; } context_attr;
typedef struct { u64 field_mask; int thread_mode; u64 tail[32]; } worker_params;
typedef struct { void (*cb)(void *, handle, status); void *arg; } error_handler;
typedef struct { u64 field_mask; const void *address; int err_mode; error_handler err_handler; u64 tail[16]; } ep_params;
typedef struct { u64 field_mask; handle address; size_t length; unsigned flags, prot; int memory_type; u64 tail[8]; } map_params;
typedef struct {
  uint32_t op_attr_mask, flags;
  void *request;
  void (*cb)(void *, status, void *);
  u64 datatype;
  void *user_data, *reply_buffer;
  int memory_type;
  void *recv_info;
  handle memh;
  u64 tail[8];
} request_params;

// X(ours, theirs, field)
#define FERRY_UCP_FIELDS(X) \
  X(context_params, ucp_params_t, features) \
  X(context_params, ucp_params_t, mt_workers_shared) \
  X(context_attr, ucp_context_attr_t, memory_types) \
  X(worker_params, ucp_worker_params_t, thread_mode) \
  X(ep_params, ucp_ep_params_t, address) \
  X(ep_params, ucp_ep_params_t, err_mode) \
  X(ep_params, ucp_ep_params_t, err_handler) \
  X(map_params, ucp_mem_map_params_t, address) \
  X(map_params, ucp_mem_map_params_t, length) \
  X(map_params, ucp_mem_map_params_t, memory_type) \
  X(request_params, ucp_request_param_t, flags) \
  X(request_params, ucp_request_param_t, cb) \
  X(request_params, ucp_request_param_t, user_data) \
  X(request_params, ucp_request_param_t, memory_type) \
  X(request_params, ucp_request_param_t, memh)

#define FERRY_UCP_CONSTANTS(X) \
  X(UCP_ATTR_FIELD_MEMORY_TYPES, 4) \
  X(UCP_EP_CLOSE_FLAG_FORCE, 1) \
  X(UCP_EP_PARAM_FIELD_ERR_HANDLER, 4) \
  X(UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, 2) \
  X(UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, 1) \
  X(UCP_ERR_HANDLING_MODE_PEER, 1) \
  X(UCP_FEATURE_RMA, 2) \
  X(UCP_FEATURE_WAKEUP, 16) \
  X(UCP_MEM_MAP_PARAM_FIELD_ADDRESS, 1) \
  X(UCP_MEM_MAP_PARAM_FIELD_LENGTH, 2) \
  X(UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, 16) \
  X(UCP_OP_ATTR_FIELD_CALLBACK, 2) \
  X(UCP_OP_ATTR_FIELD_FLAGS, 16) \
  X(UCP_OP_ATTR_FIELD_MEMH, 256) \
  X(UCP_OP_ATTR_FIELD_MEMORY_TYPE, 64) \
  X(UCP_OP_ATTR_FIELD_USER_DATA, 4) \
  X(UCP_PARAM_FIELD_FEATURES, 1) \
  X(UCP_PARAM_FIELD_MT_WORKERS_SHARED, 32) \
  X(UCP_WORKER_PARAM_FIELD_THREAD_MODE, 1) \
  X(UCS_ERR_BUSY, -15) \
  X(UCS_ERR_CANCELED, -16) \
  X(UCS_MEMORY_TYPE_CUDA, 1) \
  X(UCS_MEMORY_TYPE_HOST, 0) \
  X(UCS_THREAD_MODE_SERIALIZED, 1)

// X(result, symbol, (parameters), (arguments))
#define FERRY_UCP_FUNCTIONS(X) \
  X(void, ucp_get_version, (unsigned *major, unsigned *minor, unsigned *patch), (major, minor, patch)) \
  X(const char *, ucs_status_string, (status s), (s)) \
  X(status, ucp_config_read, (const char *prefix, const char *file, handle *config), (prefix, file, config)) \
  X(status, ucp_config_modify, (handle config, const char *name, const char *value), (config, name, value)) \
  X(void, ucp_config_release, (handle config), (config)) \
  X(status, ucp_init_version, (unsigned major, unsigned minor, const context_params *p, handle config, handle *c), \
    (major, minor, p, config, c)) \
  X(status, ucp_context_query, (handle c, context_attr *attr), (c, attr)) \
  X(void, ucp_cleanup, (handle c), (c)) \
  X(status, ucp_mem_map, (handle c, const map_params *p, handle *mem), (c, p, mem)) \
  X(status, ucp_mem_unmap, (handle c, handle mem), (c, mem)) \
  X(status, ucp_rkey_pack, (handle c, handle mem, void **key, size_t *n), (c, mem, key, n)) \
  X(void, ucp_rkey_buffer_release, (void *key), (key)) \
  X(status, ucp_ep_rkey_unpack, (handle ep, const void *packed, handle *key), (ep, packed, key)) \
  X(void, ucp_rkey_destroy, (handle key), (key)) \
  X(status, ucp_worker_create, (handle c, const worker_params *p, handle *w), (c, p, w)) \
  X(void, ucp_worker_destroy, (handle w), (w)) \
  X(status, ucp_worker_get_address, (handle w, void **address, size_t *n), (w, address, n)) \
  X(void, ucp_worker_release_address, (handle w, void *address), (w, address)) \
  X(status, ucp_worker_get_efd, (handle w, int *fd), (w, fd)) \
  X(status, ucp_worker_arm, (handle w), (w)) \
  X(status, ucp_worker_signal, (handle w), (w)) \
  X(unsigned, ucp_worker_progress, (handle w), (w)) \
  X(status, ucp_ep_create, (handle w, const ep_params *p, handle *ep), (w, p, ep)) \
  X(void, ucp_ep_print_info, (handle ep, FILE *out), (ep, out)) \
  X(pending, ucp_ep_close_nbx, (handle ep, const request_params *p), (ep, p)) \
  X(pending, ucp_ep_flush_nbx, (handle ep, const request_params *p), (ep, p)) \
  X(pending, ucp_put_nbx, (handle ep, handle local, size_t n, u64 remote, handle key, const request_params *p), \
    (ep, local, n, remote, key, p)) \
  X(pending, ucp_get_nbx, (handle ep, handle local, size_t n, u64 remote, handle key, const request_params *p), \
    (ep, local, n, remote, key, p)) \
  X(void, ucp_request_free, (void *request), (request))

#endif
