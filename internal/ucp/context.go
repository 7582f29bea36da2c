package ucp

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"fmt"
	"os"
	"sync"
	"unsafe"
)

func check(call string, s C.status) error {
	if s == 0 {
		return nil
	}
	return fmt.Errorf("%s: %s", call, C.GoString(C.call_ucs_status_string(s)))
}

// quiet keeps UCX, as it loads, from taking signals, patching libc and writing
// to standard output. Without those patches its caches could go stale, so they are off.
var quiet = map[string]string{
	"UCX_HANDLE_ERRORS": "none", "UCX_DEBUG_SIGNO": "0", "UCX_LOG_FILE": "stderr",
	"UCX_MEM_EVENTS": "n", "UCX_MEMTYPE_CACHE": "n",
}

const oldestMinor = 13

// Load opens the library, once, and returns its version.
var Load = sync.OnceValues(func() (string, error) {
	for name, value := range quiet {
		if _, set := os.LookupEnv(name); !set && os.Setenv(name, value) == nil {
			defer func() { _ = os.Unsetenv(name) }() // it was just set
		}
	}
	const advice = "install UCX 1.13 or later with its verbs support, and put its lib directory on LD_LIBRARY_PATH"
	var why [512]C.char
	if C.ferry_ucp_load(&why[0], C.size_t(len(why))) != 0 {
		return "", fmt.Errorf("cannot load UCX (%s): %s", C.GoString(&why[0]), advice)
	}
	var major, minor, patch C.uint
	C.call_ucp_get_version(&major, &minor, &patch)
	version := fmt.Sprintf("%d.%d.%d", major, minor, patch)
	if major != 1 || minor < oldestMinor {
		return "", fmt.Errorf("found UCX %s: %s", version, advice)
	}
	return version, nil
})

// Context is a set of transports and the memory registered with them.
type Context struct {
	// CUDA reports whether this build of UCX can register device memory.
	CUDA bool

	h C.handle
}

// NewContext applies settings, named without "UCX_", over the environment's.
func NewContext(settings map[string]string) (*Context, error) {
	if _, err := Load(); err != nil {
		return nil, err
	}
	var config C.handle
	if err := check("ucp_config_read", C.call_ucp_config_read(nil, nil, &config)); err != nil {
		return nil, fmt.Errorf("%w; check the UCX_ variables in the environment", err)
	}
	defer C.call_ucp_config_release(config)
	for name, value := range settings {
		cName, cValue := C.CString(name), C.CString(value)
		err := check("setting UCX_"+name+"="+value, C.call_ucp_config_modify(config, cName, cValue))
		C.free(unsafe.Pointer(cName))
		C.free(unsafe.Pointer(cValue))
		if err != nil {
			return nil, err
		}
	}
	c, params := new(Context), C.context_params{
		field_mask: C.UCP_PARAM_FIELD_FEATURES | C.UCP_PARAM_FIELD_MT_WORKERS_SHARED,
		features:   C.UCP_FEATURE_RMA | C.UCP_FEATURE_WAKEUP, mt_workers_shared: 1,
	}
	if err := check("ucp_init", C.call_ucp_init_version(1, oldestMinor, &params, config, &c.h)); err != nil {
		return nil, fmt.Errorf("%w; check UCX_TLS and UCX_NET_DEVICES against `ucx_info -d`", err)
	}
	attr := C.context_attr{field_mask: C.UCP_ATTR_FIELD_MEMORY_TYPES}
	c.CUDA = C.call_ucp_context_query(c.h, &attr) == 0 && attr.memory_types&(1<<C.UCS_MEMORY_TYPE_CUDA) != 0
	return c, nil
}

// Close is called after every worker is closed and all memory unmapped.
func (c *Context) Close() { C.call_ucp_cleanup(c.h) }

func memoryType(device bool) C.int {
	if device {
		return C.UCS_MEMORY_TYPE_CUDA
	}
	return C.UCS_MEMORY_TYPE_HOST
}

// Map registers memory, and returns the key that a peer needs to reach it.
// Device memory needs its CUDA context to be current.
func (c *Context) Map(addr, n uint64, device bool) (Mem, []byte, error) {
	params := C.map_params{
		field_mask: C.UCP_MEM_MAP_PARAM_FIELD_ADDRESS | C.UCP_MEM_MAP_PARAM_FIELD_LENGTH | C.UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
		address:    C.handle(addr), length: C.size_t(n), memory_type: memoryType(device),
	}
	var mem C.handle
	if err := check("ucp_mem_map", C.call_ucp_mem_map(c.h, &params, &mem)); err != nil {
		return 0, nil, err
	}
	var key unsafe.Pointer
	var size C.size_t
	if err := check("ucp_rkey_pack", C.call_ucp_rkey_pack(c.h, mem, &key, &size)); err != nil {
		c.Unmap(Mem(mem))
		return 0, nil, err
	}
	defer C.call_ucp_rkey_buffer_release(key)
	return Mem(mem), C.GoBytes(key, C.int(size)), nil
}

// Unmap ends a registration.
func (c *Context) Unmap(mem Mem) { C.call_ucp_mem_unmap(c.h, C.handle(mem)) }
