package cuda

/*
#cgo LDFLAGS: -ldl
#cgo noescape ferry_cuda_enter
#cgo nocallback ferry_cuda_enter
#include "shim.h"
*/
import "C"

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"
)

// driver is the real thing.
type driver struct {
	devices []Device
	state   []deviceState
	mu      sync.Mutex // serializes the filling of state
}

type deviceState struct {
	context, gather, combine atomic.Uintptr
}

func check(call string, code C.int) error {
	if code == 0 {
		return nil
	}
	var name *C.char
	C.in_cuGetErrorName(0, code, &name)
	return fmt.Errorf("%s: %s (%d)", call, C.GoString(name), int(code))
}

func load() (Driver, error) {
	var text [512]C.char
	if C.ferry_cuda_load(&text[0], C.size_t(len(text))) != 0 {
		return nil, fmt.Errorf("no NVIDIA driver for CUDA 12 or later: %s", C.GoString(&text[0]))
	}
	if err := check("cuInit", C.in_cuInit(0, 0)); err != nil {
		return nil, err
	}
	var n C.int
	if err := check("cuDeviceGetCount", C.in_cuDeviceGetCount(0, &n)); err != nil {
		return nil, err
	}
	d := &driver{state: make([]deviceState, n)}
	for dev := range n {
		var id [16]byte
		var sms, multicast C.int
		var pci [32]C.char
		if err := cmp.Or(
			check("cuDeviceGetUuid", C.in_cuDeviceGetUuid_v2(0, unsafe.Pointer(&id), dev)),
			check("cuDeviceGetName", C.in_cuDeviceGetName(0, &text[0], C.int(len(text)), dev)),
			check("cuDeviceGetPCIBusId", C.in_cuDeviceGetPCIBusId(0, &pci[0], C.int(len(pci)), dev)),
			check("cuDeviceGetAttribute", C.in_cuDeviceGetAttribute(0, &sms, C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, dev)),
		); err != nil {
			return nil, err
		}
		C.in_cuDeviceGetAttribute(0, &multicast, C.CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, dev) // unknown before CUDA 12.1
		uuid := fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
		d.devices = append(d.devices, Device{UUID: uuid, Name: C.GoString(&text[0]), PCI: C.GoString(&pci[0]), SMs: int(sms), Multicast: multicast != 0})
	}
	return d, nil
}

func (d *driver) Devices() []Device { return d.devices }

func (d *driver) Active(dev int) bool {
	var flags C.uint
	var active C.int
	return C.in_cuDevicePrimaryCtxGetState(0, C.int(dev), &flags, &active) == 0 && active != 0
}

// context returns dev's primary context.
func (d *driver) context(dev int) (C.handle, error) {
	if dev < 0 || dev >= len(d.state) {
		return 0, fmt.Errorf("there is no CUDA device %d; this process sees %d", dev, len(d.state))
	}
	if ctx := d.state[dev].context.Load(); ctx != 0 {
		return C.handle(ctx), nil
	}
	return d.retain(dev)
}

func (d *driver) retain(dev int) (C.handle, error) {
	var ctx C.handle
	err := check("cuDevicePrimaryCtxRetain", C.in_cuDevicePrimaryCtxRetain(0, &ctx, C.int(dev)))
	if err == nil {
		d.state[dev].context.Store(uintptr(ctx))
	}
	return ctx, err
}

// in makes one driver call in dev's primary context.
func (d *driver) in(dev int, name string, call func(ctx C.handle) C.int) error {
	ctx, err := d.context(dev)
	if err != nil {
		return err
	}
	return check(name, call(ctx))
}

func (d *driver) EnablePeerAccess(dev, peer int) error {
	var can C.int
	if err := check("cuDeviceCanAccessPeer", C.in_cuDeviceCanAccessPeer(0, &can, C.int(dev), C.int(peer))); err != nil {
		return err
	}
	if can == 0 {
		return fmt.Errorf("GPU %d has %w to GPU %d", dev, ErrNoPeerAccess, peer)
	}
	peerCtx, err := d.context(peer)
	if err != nil {
		return err
	}
	return d.in(dev, "cuCtxEnablePeerAccess", func(ctx C.handle) C.int {
		return except(C.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, C.in_cuCtxEnablePeerAccess(ctx, peerCtx, 0))
	})
}

func (d *driver) Within(dev int, f func()) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var mode C.int
	if err := d.in(dev, "cuCtxPushCurrent", func(ctx C.handle) C.int { return C.ferry_cuda_enter(ctx, &mode) }); err != nil {
		return err
	}
	defer C.ferry_cuda_leave(C.handle(d.state[dev].context.Load()), mode)
	f()
	return nil
}

// except turns one harmless result into success.
func except(harmless, code C.int) C.int {
	if code == harmless {
		return 0
	}
	return code
}
