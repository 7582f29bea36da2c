package cuda

// #include "shim.h"
import "C"

import (
	_ "embed" // the compiled kernel
	"os"
	"unsafe"
)

//go:embed kernel/combine.fatbin
var combineImage []byte

func (d *driver) NewMulticast(dev, devices int, n uint64) (Multicast, *os.File, error) {
	var h C.u64
	prop := C.multicast_prop{numDevices: C.uint(devices), size: C.size_t(n), handleTypes: asFile}
	if err := d.in(dev, "cuMulticastCreate", func(ctx C.handle) C.int { return C.in_cuMulticastCreate(ctx, &h, &prop) }); err != nil {
		return 0, nil, err
	}
	f, err := d.export(dev, h)
	if err != nil {
		d.ReleaseMulticast(dev, Multicast(h), 0)
		return 0, nil, err
	}
	return Multicast(h), f, nil
}

func (d *driver) ImportMulticast(dev int, f *os.File) (Multicast, error) {
	var h C.u64
	err := d.in(dev, "cuMemImportFromShareableHandle", func(ctx C.handle) C.int {
		return C.in_cuMemImportFromShareableHandle(ctx, &h, C.handle(f.Fd()), asFile)
	})
	return Multicast(h), err
}

func (d *driver) JoinMulticast(dev int, m Multicast) error {
	return d.in(dev, "cuMulticastAddDevice", func(ctx C.handle) C.int { return C.in_cuMulticastAddDevice(ctx, C.u64(m), C.int(dev)) })
}

func (d *driver) BindMulticast(dev int, m Multicast, chunk, n, addr uint64) error {
	if err := d.in(dev, "cuMulticastBindAddr", func(ctx C.handle) C.int {
		return C.in_cuMulticastBindAddr(ctx, C.u64(m), 0, C.u64(chunk), C.size_t(n), 0)
	}); err != nil {
		return err
	}
	return d.in(dev, "cuMemMap", func(ctx C.handle) C.int { return mapAt(addr, n)(ctx, C.u64(m)) })
}

func (d *driver) ReleaseMulticast(dev int, m Multicast, n uint64) {
	_ = d.in(dev, "cuMemRelease", func(ctx C.handle) C.int { // fails only if the context is dead
		if n > 0 {
			C.in_cuMulticastUnbind(ctx, C.u64(m), C.int(dev), 0, C.size_t(n)) // it may never have been bound
		}
		return C.in_cuMemRelease(ctx, C.u64(m))
	})
}

func (d *driver) Combine(s Stream, blocks int, args *CombineArgs) error {
	ctx, err := d.context(s.Device)
	if err != nil {
		return err
	}
	kernel := &d.state[s.Device].combine
	if err := d.loadKernel(ctx, kernel, combineImage, "ferry_combine"); err != nil {
		return err
	}
	return check("cuLaunchKernel",
		C.ferry_cuda_launch(ctx, C.handle(kernel.Load()), C.uint(blocks), Threads, C.handle(s.Handle), (*C.char)(unsafe.Pointer(args))))
}
