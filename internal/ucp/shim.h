// For each UCP function F, call_F calls it in the library that was loaded.
#include "abi.h"

#define X(name, value) name = value,
enum { FERRY_UCP_CONSTANTS(X) };
#undef X

#define X(result, name, params, args) result call_##name params;
FERRY_UCP_FUNCTIONS(X)
#undef X

// Matches the Go type Op.
typedef struct { u64 local, remote, len; handle mem, key; } op;

// Counts unfinished requests. It lives in C memory, since UCP keeps its address.
typedef struct { int pending, status; } batch;

// Loads UCP. On failure it returns -1 and explains in why.
int ferry_ucp_load(char *why, size_t n);
// Connects. A failure of the endpoint later sets failure->status.
status ferry_ucp_connect(handle worker, const void *address, batch *failure, handle *ep);
// Posts the operations, and then a flush if asked.
void ferry_ucp_post(handle ep, const op *ops, size_t n, int put, int memory_type, int flush, batch *b);
// Closes by force, which cancels all that is in flight.
void ferry_ucp_abort(handle ep, batch *b);
// Returns the endpoint's description, for the caller to free.
char *ferry_ucp_describe(handle ep);
