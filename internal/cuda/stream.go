package cuda

/*
#cgo noescape ferry_cuda_launch
#cgo nocallback ferry_cuda_launch
#include "shim.h"
*/
import "C"

import (
	"cmp"
	_ "embed" // the compiled kernel
	"sync/atomic"
	"unsafe"
)

//go:embed kernel/gather.fatbin
var gatherImage []byte

func (d *driver) loadKernel(ctx C.handle, into *atomic.Uintptr, image []byte, function string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if into.Load() != 0 {
		return nil
	}
	// The driver wants the image aligned, and may read it after this call. It
	// stays loaded for as long as the context does.
	var module, kernel C.handle
	if err := check("cuModuleLoadData", C.in_cuModuleLoadData(ctx, &module, C.CBytes(image))); err != nil {
		return err
	}
	name := []byte(function + "\x00")
	err := check("cuModuleGetFunction", C.in_cuModuleGetFunction(ctx, &kernel, module, (*C.char)(unsafe.Pointer(&name[0]))))
	into.Store(uintptr(kernel))
	return err
}

func (d *driver) NewStream(dev int) (Stream, error) {
	ctx, err := d.context(dev)
	if err != nil {
		return Stream{}, err
	}
	var least, greatest C.int
	if err := cmp.Or(d.loadKernel(ctx, &d.state[dev].gather, gatherImage, "ferry_gather"),
		check("cuCtxGetStreamPriorityRange", C.in_cuCtxGetStreamPriorityRange(ctx, &least, &greatest))); err != nil {
		return Stream{}, err
	}
	var s C.handle
	err = check("cuStreamCreateWithPriority", C.in_cuStreamCreateWithPriority(ctx, &s, C.CU_STREAM_NON_BLOCKING, greatest))
	return Stream{dev, uintptr(s)}, err
}

func (d *driver) DestroyStream(s Stream) error {
	return cmp.Or(
		d.in(s.Device, "cuStreamSynchronize", func(ctx C.handle) C.int { return C.in_cuStreamSynchronize(ctx, C.handle(s.Handle)) }),
		d.in(s.Device, "cuStreamDestroy", func(ctx C.handle) C.int { return C.in_cuStreamDestroy_v2(ctx, C.handle(s.Handle)) }))
}

func (d *driver) StreamError(s Stream) error {
	return d.in(s.Device, "cuStreamQuery", func(ctx C.handle) C.int {
		return except(C.CUDA_ERROR_NOT_READY, C.in_cuStreamQuery(ctx, C.handle(s.Handle)))
	})
}

func (d *driver) Copy(s Stream, c Copy, flag uint64, seq uint32) error {
	ctx, stream := C.handle(d.state[s.Device].context.Load()), C.handle(s.Handle)
	var err error
	if c.Peer {
		src, dst := C.handle(d.state[c.SrcDevice].context.Load()), C.handle(d.state[c.DstDevice].context.Load())
		err = check("cuMemcpyPeerAsync", C.in_cuMemcpyPeerAsync(ctx, C.u64(c.Dst), dst, C.u64(c.Src), src, C.size_t(c.Len), stream))
	} else {
		err = check("cuMemcpyAsync", C.in_cuMemcpyAsync(ctx, C.u64(c.Dst), C.u64(c.Src), C.size_t(c.Len), stream))
	}
	if err != nil {
		return err
	}
	if err = check("cuStreamWriteValue32", C.in_cuStreamWriteValue32_v2(ctx, stream, C.u64(flag), C.uint32_t(seq), 0)); err != nil {
		C.in_cuStreamSynchronize(ctx, stream) // an error must mean that nothing is running
	}
	return err
}

func (d *driver) Gather(s Stream, blocks int, args *Args) error {
	state := &d.state[s.Device]
	return check("cuLaunchKernel", C.ferry_cuda_launch(C.handle(state.context.Load()), C.handle(state.gather.Load()),
		C.uint(blocks), Threads, C.handle(s.Handle), (*C.char)(unsafe.Pointer(args)))) // as char*, cgo does not scan what lies around it
}

// contextOf returns the context of one of the application's streams.
func (d *driver) contextOf(s Stream) (C.handle, error) {
	if s.IsDefault() {
		return d.context(s.Device)
	}
	var ctx C.handle
	err := check("cuStreamGetCtx", C.in_cuStreamGetCtx(0, C.handle(s.Handle), &ctx))
	return ctx, err
}

func (d *driver) CheckNotCapturing(s Stream) error {
	var ctx C.handle // another stream knows its own, and asking for it is not allowed during a capture
	var err error
	if s.IsDefault() {
		ctx, err = d.context(s.Device)
	}
	var status C.int
	if err = cmp.Or(err, check("cuStreamIsCapturing", C.in_cuStreamIsCapturing(ctx, C.handle(s.Handle), &status))); err == nil && status != 0 {
		return ErrCapturing
	}
	return err
}

func (d *driver) Follow(s Stream, e Event) error {
	ctx, err := d.contextOf(s)
	if err != nil {
		return err
	}
	return check("cuStreamWaitEvent", C.in_cuStreamWaitEvent(ctx, C.handle(s.Handle), C.handle(e), 0))
}

func (d *driver) Record(s Stream) (Event, error) {
	ctx, err := d.contextOf(s)
	if err != nil {
		return 0, err
	}
	var e C.handle
	if err := check("cuEventCreate", C.in_cuEventCreate(ctx, &e, C.CU_EVENT_DISABLE_TIMING)); err != nil {
		return 0, err
	}
	if err := check("cuEventRecord", C.in_cuEventRecord(ctx, e, C.handle(s.Handle))); err != nil {
		C.in_cuEventDestroy_v2(ctx, e)
		return 0, err
	}
	return Event(e), nil
}

func (d *driver) Fired(e Event) (bool, error) {
	code := C.in_cuEventQuery(0, C.handle(e))
	return code == 0, check("cuEventQuery", except(C.CUDA_ERROR_NOT_READY, code))
}

func (d *driver) DestroyEvent(e Event) error {
	return check("cuEventDestroy", C.in_cuEventDestroy_v2(0, C.handle(e)))
}

func (d *driver) Hold(s Stream, flag uint64, seq uint32) error {
	ctx, err := d.contextOf(s)
	if err != nil {
		return err
	}
	return check("cuStreamWaitValue32",
		C.in_cuStreamWaitValue32_v2(ctx, C.handle(s.Handle), C.u64(flag), C.uint32_t(seq), C.CU_STREAM_WAIT_VALUE_GEQ))
}
