package cuda

import (
	"testing"

	"github.com/ferryxfer/ferry/internal/testenv"
)

func TestDeclarations(t *testing.T) {
	testenv.CompileAgainst(t, "FERRY_TEST_CUDA_HEADERS", `
#include <cuda.h>
#include "abi.h"
#define X(name, value) static_assert(name == value, #name);
FERRY_CUDA_CONSTANTS(X)
#undef X
#define X(name, params, args) static_assert(alike((int (*) params)nullptr, name), #name);
FERRY_CUDA_FUNCTIONS(X)
static_assert(sizeof(ipc_handle) == sizeof(CUipcMemHandle) && sizeof(access_desc) == sizeof(CUmemAccessDesc));
static_assert(sizeof(multicast_prop) == sizeof(CUmulticastObjectProp));
static_assert(offsetof(multicast_prop, handleTypes) == offsetof(CUmulticastObjectProp, handleTypes));
static_assert(sizeof(chunk_prop) == sizeof(CUmemAllocationProp));
static_assert(offsetof(chunk_prop, gpuDirectRDMACapable) == offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable));
static_assert(offsetof(chunk_prop, location) == offsetof(CUmemAllocationProp, location));
static_assert(offsetof(chunk_prop, requestedHandleTypes) == offsetof(CUmemAllocationProp, requestedHandleTypes));
`)
}
