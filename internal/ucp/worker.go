package ucp

/*
#cgo noescape ferry_ucp_post
#cgo nocallback ferry_ucp_post
#cgo nocallback call_ucp_worker_progress
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Worker is a progress engine with at most one endpoint of its own. Closing it
// ends all access through it, by us or by a peer.
type Worker struct {
	// Events is readable when an armed worker has something to do.
	Events *os.File

	poll    [1]unix.PollFd
	h, ep   C.handle
	batches *[Batches + 2]C.batch // the caller's, then these two:
}

const (
	failureBatch = Batches + iota
	closeBatch
)

// NewWorker makes a worker.
func (c *Context) NewWorker() (*Worker, error) {
	w := new(Worker)
	params := C.worker_params{field_mask: C.UCP_WORKER_PARAM_FIELD_THREAD_MODE, thread_mode: C.UCS_THREAD_MODE_SERIALIZED}
	var h C.handle
	if err := check("ucp_worker_create", C.call_ucp_worker_create(c.h, &params, &h)); err != nil {
		return nil, err
	}
	w.h, w.batches = h, (*[Batches + 2]C.batch)(C.calloc(Batches+2, C.sizeof_batch))
	var efd C.int
	var fd int
	err := check("ucp_worker_get_efd", C.call_ucp_worker_get_efd(w.h, &efd))
	if err == nil {
		fd, err = unix.FcntlInt(uintptr(efd), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err == nil {
		err = unix.SetNonblock(fd, true) // which makes the runtime poll it
		w.poll[0] = unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
		w.Events = os.NewFile(uintptr(fd), "ucx-worker")
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

// Close frees the worker. Its keys must have been destroyed.
func (w *Worker) Close() {
	w.Abort()
	_ = w.Events.Close() // perhaps closed already, to wake its reader
	C.call_ucp_worker_destroy(w.h)
	C.free(unsafe.Pointer(w.batches))
}

// Address is what a peer connects to.
func (w *Worker) Address() ([]byte, error) {
	var address unsafe.Pointer
	var size C.size_t
	if err := check("ucp_worker_get_address", C.call_ucp_worker_get_address(w.h, &address, &size)); err != nil {
		return nil, err
	}
	defer C.call_ucp_worker_release_address(w.h, address)
	return C.GoBytes(address, C.int(size)), nil
}

// padded guards against UCX reading past the end of what a peer sent, since it is told no length.
func padded(b []byte) unsafe.Pointer {
	return unsafe.Pointer(&append(b[:len(b):len(b)], make([]byte, 4096)...)[0])
}

// Connect makes the worker's endpoint. It completes in the background.
func (w *Worker) Connect(address []byte) error {
	// The low bits of the first byte are the format's version, which UCX asserts.
	if len(address) < 2 || len(address) > 64<<10 || address[0]&15 > 1 {
		return errors.New("a malformed UCX address")
	}
	var ep C.handle
	err := check("ucp_ep_create", C.ferry_ucp_connect(w.h, padded(address), &w.batches[failureBatch], &ep))
	if err == nil {
		w.ep = ep
	}
	return err
}

// Transports names what the endpoint moves data over, as transport/device.
func (w *Worker) Transports() []string {
	text := C.ferry_ucp_describe(w.ep)
	defer C.free(unsafe.Pointer(text))
	return transports(C.GoString(text))
}

// Failure is what broke the endpoint, or nil.
func (w *Worker) Failure() error { return check("UCX", C.status(w.batches[failureBatch].status)) }

// Unpack turns a peer's key into one for this worker's endpoint.
func (w *Worker) Unpack(packed []byte) (Key, error) {
	if _, err := CheckKey(packed); err != nil {
		return 0, err
	}
	var key C.handle
	err := check("ucp_ep_rkey_unpack", C.call_ucp_ep_rkey_unpack(w.ep, padded(packed), &key))
	return Key(key), err
}

// Destroy frees a key.
func (*Worker) Destroy(key Key) { C.call_ucp_rkey_destroy(C.handle(key)) }

func cBool(b bool) C.int {
	if b {
		return 1
	}
	return 0
}

// Post starts ops, in one call, as the batch of that number. A put's completion
// only frees its source; with flush, the batch ends when all puts so far have landed.
func (w *Worker) Post(batch int, ops []Op, put, device, flush bool) {
	w.batches[batch].status = 0
	C.ferry_ucp_post(w.ep, (*C.op)(unsafe.Pointer(unsafe.SliceData(ops))), C.size_t(len(ops)),
		cBool(put), memoryType(device), cBool(flush), &w.batches[batch])
}

// Ended reports whether a batch has ended, and how.
func (w *Worker) Ended(batch int) (bool, error) {
	b := &w.batches[batch]
	if b.pending > 0 {
		return false, nil
	}
	return true, check("UCX", C.status(b.status))
}

// Progress runs callbacks and protocols, and reports whether there were any.
func (w *Worker) Progress() bool { return C.call_ucp_worker_progress(w.h) != 0 }

// Arm reports whether it is safe to wait for Events. The runtime waits for an
// edge, which never comes if the descriptor is readable already.
func (w *Worker) Arm() bool {
	if C.call_ucp_worker_arm(w.h) == C.UCS_ERR_BUSY {
		return false
	}
	n, err := unix.Poll(w.poll[:], 0)
	return n == 0 && err == nil
}

// Signal makes Events readable. It needs no lock.
func (w *Worker) Signal() { C.call_ucp_worker_signal(w.h) }

// Abort closes the endpoint by force, which is the only way to cancel puts and
// gets. Afterwards nothing touches local memory, though batches may never end.
func (w *Worker) Abort() {
	if w.ep == 0 {
		return
	}
	C.ferry_ucp_abort(w.ep, &w.batches[closeBatch])
	for w.ep = 0; w.batches[closeBatch].pending > 0; {
		if !w.Progress() {
			time.Sleep(50 * time.Microsecond)
		}
	}
}
