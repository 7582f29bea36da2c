//go:build cgo

#include "shim.h"

#include <dlfcn.h>

#define X(result, name, params, args) \
  static result(*name) params;        \
  result call_##name params { return name args; }
FERRY_UCP_FUNCTIONS(X)
#undef X

int ferry_ucp_load(char *why, size_t n) {
  void *lib = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
#define X(result, name, params, args) &&(name = dlsym(lib, #name))
  if (lib FERRY_UCP_FUNCTIONS(X)) return 0;
#undef X
  snprintf(why, n, "%s", dlerror());
  return -1;
}

static void record(batch *b, status s) {
  if (!b->status) b->status = s;
}

static void on_failure(void *failure, handle ep, status s) { record(failure, s); }

static void on_done(void *request, status s, void *b) {
  record(b, s);
  ((batch *)b)->pending--;
  ucp_request_free(request);
}

static request_params counted(batch *b) {
  return (request_params){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .cb = on_done, .user_data = b};
}

static void count(batch *b, pending p) {
  if (p > 0) b->pending++;
  else record(b, p);
}

status ferry_ucp_connect(handle worker, const void *address, batch *failure, handle *ep) {
  ep_params p = {
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = address, .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler = {on_failure, failure}};
  return ucp_ep_create(worker, &p, ep);
}

void ferry_ucp_post(handle ep, const op *ops, size_t n, int put, int memory_type, int flush, batch *b) {
  request_params p = counted(b);
  p.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  p.memory_type = memory_type;
  for (const op *o = ops; o < ops + n && !b->status; o++) {
    p.memh = o->mem;
    count(b, (put ? ucp_put_nbx : ucp_get_nbx)(ep, o->local, o->len, o->remote, o->key, &p));
  }
  p = counted(b);
  if (flush) count(b, ucp_ep_flush_nbx(ep, &p));
}

void ferry_ucp_abort(handle ep, batch *b) {
  request_params p = counted(b);
  p.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  p.flags = UCP_EP_CLOSE_FLAG_FORCE;
  count(b, ucp_ep_close_nbx(ep, &p));
}

char *ferry_ucp_describe(handle ep) {
  char *text = NULL;
  size_t n;
  FILE *out = open_memstream(&text, &n);
  if (!out) return NULL;
  ucp_ep_print_info(ep, out);
  fclose(out);
  return text;
}
