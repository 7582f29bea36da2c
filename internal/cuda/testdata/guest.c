// Calls each driver function through the shim, on a thread that is in the global capture
// mode and has a context of its own. In that mode a call would break any thread's graph capture.
#include "../shim.c"

static int mode, depth, calls, breaches;

static int exchange(int *other) {
  int was = mode;
  mode = *other, *other = was;
  return 0;
}
static int push(handle context) { return (void)context, depth++, 0; }
static int pop(handle *context) { return (void)context, depth--, 0; }
static int any(void) { return calls++, breaches += mode != CU_STREAM_CAPTURE_MODE_RELAXED || depth != 1, 1; }

int main(void) {
  int expected = 0;
  int (*volatile call)(handle); // the stand-in reads no other argument
#define X(name, params, args) name = (void *)any;
  FERRY_CUDA_FUNCTIONS(X)
#undef X
  cuThreadExchangeStreamCaptureMode = (void *)exchange;
  cuCtxPushCurrent_v2 = (void *)push, cuCtxPopCurrent_v2 = (void *)pop;
#define X(name, params, args) \
  if ((void *)name == (void *)any) expected++, call = (void *)in_##name, call((handle)1);
  FERRY_CUDA_FUNCTIONS(X)
#undef X
  printf("%d calls of %d, %d breaches, left in mode %d at depth %d\n", calls, expected, breaches, mode, depth);
  return !calls || calls != expected || breaches || mode || depth;
}
