// For each driver function F, in_F(context, ...) calls it with that context
// current. The current context belongs to the OS thread and goroutines change
// threads, so it is pushed and popped inside one C call. Context 0 pushes nothing.
//
// The thread is in relaxed capture mode meanwhile. Otherwise many calls would fail,
// and break the capture, while any thread of the application captures a graph.
#include "abi.h"

#define X(name, value) name = value,
enum { FERRY_CUDA_CONSTANTS(X) };
#undef X

#define UNPACK(...) __VA_ARGS__
#define X(name, params, args) int in_##name(handle context, UNPACK params);
FERRY_CUDA_FUNCTIONS(X)
#undef X

typedef struct {
  handle context;
  u64 id, base, size;
  unsigned type, legacy_ipc;
  int device;
} pointer_info;

// Bracket calls that another library makes on this thread, as in_F does its own.
int ferry_cuda_enter(handle context, int *mode);
void ferry_cuda_leave(handle context, int mode);

// Loads the driver. On failure it returns -1 and explains in why.
int ferry_cuda_load(char *why, size_t n);
int ferry_cuda_pointer(u64 p, pointer_info *info);
// Returns the ID of the allocation or chunk around p, or 0 if nothing is mapped there.
u64 ferry_cuda_identity(u64 p);
int ferry_cuda_launch(handle context, handle f, unsigned blocks, unsigned threads, handle s, char *args);
