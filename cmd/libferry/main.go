// Libferry is ferry's C interface, which ferry.h describes. Build it with
// -buildmode=c-shared. It only translates: all logic is in package agent.
package main

// #include "shim.h"
import "C"

import (
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func main() {}

// object is what a handle stands for: an agent, a list or a request of one, or a call.
type object struct {
	owner *instance
	value any
}

var handles = struct {
	sync.RWMutex
	last    C.ferry_handle
	objects map[C.ferry_handle]object
}{objects: map[C.ferry_handle]object{}}

func newHandle(owner *instance, value any, err error) C.ferry_handle {
	if err != nil {
		return C.ferry_handle(result(err))
	}
	handles.Lock()
	defer handles.Unlock()
	handles.last++
	handles.objects[handles.last] = object{owner, value}
	return handles.last
}

func find[T any](h C.ferry_handle) (*instance, T, error) {
	handles.RLock()
	o := handles.objects[h]
	handles.RUnlock()
	value, ok := o.value.(T)
	if !ok {
		return nil, value, errHandle
	}
	return o.owner, value, nil
}

var errHandle = xfer.Errorf(xfer.ErrInvalid, "the handle has been released, or its agent closed, or it is of the wrong type")

// with runs f on the object behind a handle.
func with[T any](h C.ferry_handle, f func(*instance, T) error) C.int {
	a, value, err := find[T](h)
	if err == nil {
		err = f(a, value)
	}
	return result(err)
}

// view is the caller's array, as a slice of a Go type with the same layout.
func view[T, E any](p *E, n C.size_t) []T {
	if p == nil {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(p)), n)
}

func bytesAt(p C.data, n C.size_t) []byte { return view[byte]((*byte)(p), n) }

func goString(s *C.text) string { return C.GoString(s) }

// small keeps an unknown kind or operation from wrapping around to a valid one.
func small(v C.int) uint8 { return uint8(min(uint32(v), 255)) }

func list(kind C.int, descs *C.const_desc, n C.size_t) memreg.List {
	return memreg.List{Kind: memreg.Kind(small(kind)), Descs: view[memreg.Desc](descs, n)}
}

// copyList is list for a function that may outlast its caller's array.
func copyList(kind C.int, descs *C.const_desc, n C.size_t) memreg.List {
	l := list(kind, descs, n)
	l.Descs = slices.Clone(l.Descs)
	return l
}

func give(out *C.ferry_bytes, b []byte, err error) error {
	if err == nil {
		out.data, out.len = (*C.char)(C.malloc(C.size_t(len(b)+1))), C.size_t(len(b))
		_ = append(append(view[byte](out.data, out.len+1)[:0], b...), 0)
	}
	return err
}

func giveJSON(out *C.ferry_bytes, v any) error {
	b, err := json.Marshal(v)
	return give(out, b, err)
}

func duration(seconds C.double) time.Duration { return time.Duration(min(float64(seconds), 1e9) * 1e9) }

func within(seconds C.double) (context.Context, context.CancelFunc) {
	if seconds < 0 {
		return context.Background(), func() {}
	}
	return context.WithTimeout(context.Background(), duration(seconds))
}
