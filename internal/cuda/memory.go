package cuda

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"unsafe"

	"github.com/ferryxfer/ferry/internal/nofork"
)

func (d *driver) Alloc(dev int, n uint64) (uint64, error) {
	var p C.u64
	err := d.in(dev, "cuMemAlloc", func(ctx C.handle) C.int { return C.in_cuMemAlloc_v2(ctx, &p, C.size_t(n)) })
	return uint64(p), err
}

func (d *driver) Free(dev int, addr uint64) error {
	return d.in(dev, "cuMemFree", func(ctx C.handle) C.int { return C.in_cuMemFree_v2(ctx, C.u64(addr)) })
}

func (d *driver) Available(dev int) (uint64, error) {
	var free, total C.size_t
	err := d.in(dev, "cuMemGetInfo", func(ctx C.handle) C.int { return C.in_cuMemGetInfo_v2(ctx, &free, &total) })
	return uint64(free), err
}

func (d *driver) Allocation(addr uint64) (Allocation, error) {
	var info C.pointer_info
	if err := check("cuPointerGetAttributes", C.ferry_cuda_pointer(C.u64(addr), &info)); err != nil {
		return Allocation{}, err
	}
	a := Allocation{Base: uint64(info.base), Size: uint64(info.size), Device: int(info.device), ID: uint64(info.id)}
	switch info._type {
	case C.CU_MEMORYTYPE_HOST:
		a.Type = Pinned
		return a, nil
	case C.CU_MEMORYTYPE_DEVICE:
	default:
		return Allocation{}, nil
	}
	ctx, err := d.context(a.Device)
	if err != nil {
		return a, err
	}
	if info.context != 0 && info.context != ctx {
		return a, fmt.Errorf("it belongs to a CUDA context other than GPU %d's primary one", a.Device)
	}
	// For VMM memory the range above is the whole reservation; this is the chunk.
	var size C.size_t
	if err := check("cuMemGetAddressRange", C.in_cuMemGetAddressRange_v2(ctx, &info.base, &size, C.u64(addr))); err != nil {
		return a, err
	}
	a.Base, a.Size = uint64(info.base), uint64(size)
	var chunk C.u64
	switch {
	case info.legacy_ipc != 0:
		a.Type = Plain
	case C.in_cuMemRetainAllocationHandle(ctx, &chunk, C.handle(a.Base)) == 0:
		a.Type = Chunk
		C.in_cuMemRelease(ctx, chunk)
	default:
		a.Type = Private
	}
	return a, nil
}

func (d *driver) Identity(addr uint64) uint64 { return uint64(C.ferry_cuda_identity(C.u64(addr))) }

func (d *driver) Memcpy(dev int, dst, src, n uint64) error {
	return d.in(dev, "cuMemcpyAsync", func(ctx C.handle) C.int {
		if code := C.in_cuMemcpyAsync(ctx, C.u64(dst), C.u64(src), C.size_t(n), 0); code != 0 {
			return code
		}
		return C.in_cuStreamSynchronize(ctx, 0)
	})
}

func (d *driver) HostAlloc(dev int, n uint64) (uint64, error) {
	var p C.handle
	err := d.in(dev, "cuMemHostAlloc", func(ctx C.handle) C.int {
		return C.in_cuMemHostAlloc(ctx, &p, C.size_t(n), C.CU_MEMHOSTALLOC_PORTABLE|C.CU_MEMHOSTALLOC_DEVICEMAP)
	})
	return uint64(p), err
}

func (d *driver) HostFree(dev int, addr uint64) error {
	return d.in(dev, "cuMemFreeHost", func(ctx C.handle) C.int { return C.in_cuMemFreeHost(ctx, C.handle(addr)) })
}

func (d *driver) HostRegister(dev int, addr, n uint64) error {
	return d.in(dev, "cuMemHostRegister", func(ctx C.handle) C.int {
		return C.in_cuMemHostRegister_v2(ctx, C.handle(addr), C.size_t(n), C.CU_MEMHOSTREGISTER_PORTABLE|C.CU_MEMHOSTREGISTER_DEVICEMAP)
	})
}

func (d *driver) HostUnregister(dev int, addr uint64) error {
	return d.in(dev, "cuMemHostUnregister", func(ctx C.handle) C.int { return C.in_cuMemHostUnregister(ctx, C.handle(addr)) })
}

func (d *driver) IpcExport(dev int, base uint64) (IpcHandle, error) {
	var h C.ipc_handle
	err := d.in(dev, "cuIpcGetMemHandle", func(ctx C.handle) C.int { return C.in_cuIpcGetMemHandle(ctx, &h, C.u64(base)) })
	return *(*IpcHandle)(unsafe.Pointer(&h)), err
}

func (d *driver) IpcOpen(dev int, h IpcHandle) (uint64, error) {
	var p C.u64
	err := d.in(dev, "cuIpcOpenMemHandle", func(ctx C.handle) C.int {
		return C.in_cuIpcOpenMemHandle_v2(ctx, &p, *(*C.ipc_handle)(unsafe.Pointer(&h)), C.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
	})
	return uint64(p), err
}

func (d *driver) IpcClose(dev int, base uint64) error {
	return d.in(dev, "cuIpcCloseMemHandle", func(ctx C.handle) C.int { return C.in_cuIpcCloseMemHandle(ctx, C.u64(base)) })
}

func (d *driver) Extent(dev int, base uint64) (uint64, error) {
	var start C.u64
	var size C.size_t
	err := d.in(dev, "cuMemGetAddressRange", func(ctx C.handle) C.int { return C.in_cuMemGetAddressRange_v2(ctx, &start, &size, C.u64(base)) })
	return uint64(start) + uint64(size) - base, err
}

func (d *driver) Reserve(dev int, n uint64) (uint64, error) {
	var p C.u64
	err := d.in(dev, "cuMemAddressReserve", func(ctx C.handle) C.int { return C.in_cuMemAddressReserve(ctx, &p, C.size_t(n), 0, 0, 0) })
	return uint64(p), err
}

func (d *driver) Unreserve(dev int, addr, n uint64) error {
	return d.in(dev, "cuMemAddressFree", func(ctx C.handle) C.int { return C.in_cuMemAddressFree(ctx, C.u64(addr), C.size_t(n)) })
}

func (d *driver) Unmap(dev int, addr uint64, chunks []uint64) (err error) {
	for _, size := range chunks {
		err = errors.Join(err, d.in(dev, "cuMemUnmap", func(ctx C.handle) C.int { return C.in_cuMemUnmap(ctx, C.u64(addr), C.size_t(size)) }))
		addr += size
	}
	return err
}

// mapChunk gets a chunk's handle, maps it and releases it. A mapping outlives its handle.
func (d *driver) mapChunk(dev int, addr, n uint64, getName string, get func(C.handle, *C.u64) C.int) error {
	var h C.u64
	if err := d.in(dev, getName, func(ctx C.handle) C.int { return get(ctx, &h) }); err != nil {
		return err
	}
	return d.in(dev, "cuMemMap", func(ctx C.handle) C.int {
		defer C.in_cuMemRelease(ctx, h)
		return mapAt(addr, n)(ctx, h)
	})
}

func mapAt(addr, n uint64) func(C.handle, C.u64) C.int {
	return func(ctx C.handle, h C.u64) C.int { return C.in_cuMemMap(ctx, C.u64(addr), C.size_t(n), 0, h, 0) }
}

func onDevice(dev int) C.mem_location {
	return C.mem_location{_type: C.CU_MEM_LOCATION_TYPE_DEVICE, id: C.int(dev)}
}

const asFile = C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

func (d *driver) CreateChunk(dev int, addr, n uint64, exportable bool) error {
	prop := C.chunk_prop{_type: C.CU_MEM_ALLOCATION_TYPE_PINNED, location: onDevice(dev)}
	if exportable {
		prop.requestedHandleTypes = asFile
	}
	var gpuDirect C.int // without this flag, no NIC can register the chunk
	C.in_cuDeviceGetAttribute(0, &gpuDirect, C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, C.int(dev))
	prop.gpuDirectRDMACapable = C.uchar(gpuDirect)
	return d.mapChunk(dev, addr, n, "cuMemCreate", func(ctx C.handle, h *C.u64) C.int {
		return C.in_cuMemCreate(ctx, h, C.size_t(n), &prop, 0)
	})
}

func (d *driver) ImportChunk(dev int, addr, n uint64, f *os.File) error {
	return d.mapChunk(dev, addr, n, "cuMemImportFromShareableHandle", func(ctx C.handle, h *C.u64) C.int {
		return C.in_cuMemImportFromShareableHandle(ctx, h, C.handle(f.Fd()), asFile)
	})
}

func (d *driver) ExportChunk(dev int, addr uint64) (*os.File, error) {
	var h C.u64
	if err := d.in(dev, "cuMemRetainAllocationHandle", func(ctx C.handle) C.int {
		return C.in_cuMemRetainAllocationHandle(ctx, &h, C.handle(addr))
	}); err != nil {
		return nil, err
	}
	defer C.in_cuMemRelease(C.handle(d.state[dev].context.Load()), h)
	return d.export(dev, h)
}

func (d *driver) export(dev int, h C.u64) (*os.File, error) {
	var fd C.int
	defer nofork.Hold()()
	if err := d.in(dev, "cuMemExportToShareableHandle", func(ctx C.handle) C.int {
		return C.in_cuMemExportToShareableHandle(ctx, unsafe.Pointer(&fd), h, asFile, 0)
	}); err != nil {
		return nil, err
	}
	syscall.CloseOnExec(int(fd))
	return nofork.NewFile(int(fd), "cuda-handle"), nil
}

func (d *driver) GrantAccess(dev int, addr, n uint64) error {
	desc := C.access_desc{location: onDevice(dev), flags: C.CU_MEM_ACCESS_FLAGS_PROT_READWRITE}
	return d.in(dev, "cuMemSetAccess", func(ctx C.handle) C.int { return C.in_cuMemSetAccess(ctx, C.u64(addr), C.size_t(n), &desc, 1) })
}
