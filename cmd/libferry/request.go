package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func derive[T any](h C.ferry_handle, f func(*instance) (T, error)) C.ferry_handle {
	var value T
	a, _, err := find[*instance](h)
	if err == nil {
		value, err = f(a)
	}
	return newHandle(a, value, err)
}

//export ferry_prepare
func ferry_prepare(h C.ferry_handle, peer *C.text, kind C.int, descs *C.const_desc, n C.size_t) C.ferry_handle {
	return derive(h, func(a *instance) (*agent.Dlist, error) { return a.PrepXferDlist(goString(peer), list(kind, descs, n)) })
}

//export ferry_prepare_strided
func ferry_prepare_strided(h C.ferry_handle, peer *C.text, kind C.int, runs *C.const_run, n C.size_t) C.ferry_handle {
	return derive(h, func(a *instance) (*agent.Dlist, error) {
		return a.PrepStridedDlist(goString(peer), memreg.Runs{Kind: memreg.Kind(small(kind)), Runs: view[memreg.Run](runs, n)})
	})
}

//export ferry_make_request
func ferry_make_request(op C.int, local C.ferry_handle, localIndices *C.indices, nLocal C.size_t,
	remote C.ferry_handle, remoteIndices *C.indices, nRemote C.size_t, notif C.data, notifLen C.size_t,
) C.ferry_handle {
	var r *agent.Request
	a, ours, ourErr := find[*agent.Dlist](local)
	_, theirs, err := find[*agent.Dlist](remote)
	if err = cmp.Or(ourErr, err); err == nil {
		r, err = a.MakeXferReq(xfer.Op(small(op)), ours, view[int](localIndices, nLocal), theirs, view[int](remoteIndices, nRemote),
			xfer.WithNotif(bytesAt(notif, notifLen)))
	}
	return newHandle(a, r, err)
}

//export ferry_create_request
func ferry_create_request(h C.ferry_handle, op, localKind C.int, local *C.const_desc, nLocal C.size_t,
	remoteKind C.int, remote *C.const_desc, nRemote C.size_t, peer *C.text, notif C.data, notifLen C.size_t,
) C.ferry_handle {
	return derive(h, func(a *instance) (*agent.Request, error) {
		return a.CreateXferReq(xfer.Op(small(op)), list(localKind, local, nLocal), list(remoteKind, remote, nRemote), goString(peer),
			xfer.WithNotif(bytesAt(notif, notifLen)))
	})
}

// progress runs f, if there is one, and then reports where the request stands.
func progress(h C.ferry_handle, f func(*instance, *agent.Request) error) C.int {
	a, r, err := find[*agent.Request](h)
	if err == nil && f != nil {
		err = f(a, r)
	}
	if err != nil {
		return result(err)
	}
	state, err := a.GetXferStatus(r)
	switch state {
	case xfer.InProgress:
		return C.FERRY_IN_PROGRESS
	case xfer.Created:
		err = xfer.ErrNotPosted
	}
	return result(err)
}

//export ferry_post
func ferry_post(h C.ferry_handle, o *C.options) C.int {
	return progress(h, func(a *instance, r *agent.Request) error {
		if o == nil {
			return a.PostXferReq(r)
		}
		opts := [...]xfer.Option{ // by their bits in o.with
			xfer.WithNotif(bytesAt(C.data(o.notif), o.notif_len)), xfer.WithTimeout(duration(o.timeout)), xfer.WithStrict(),
			xfer.WithStream(uintptr(o.after)), xfer.WithEvent(uintptr(o.after)),
		}
		for i := range opts {
			if o.with>>i&1 == 0 {
				opts[i] = xfer.Option{}
			}
		}
		return a.PostXferReq(r, opts[:]...)
	})
}

//export ferry_status
func ferry_status(h C.ferry_handle) C.int { return progress(h, nil) }

//export ferry_wait
func ferry_wait(h C.ferry_handle, seconds C.double) C.int {
	ctx, cancel := within(seconds)
	defer cancel()
	if _, r, err := find[*agent.Request](h); err == nil {
		return waited(r.Wait(ctx))
	}
	_, c, err := find[*call](h)
	if err != nil {
		return result(err)
	}
	return c.wait(ctx)
}

// waited is result for a wait that may end before its request does.
func waited(err error) C.int {
	if errors.Is(err, xfer.ErrActive) {
		return C.FERRY_IN_PROGRESS
	}
	return result(err)
}

//export ferry_cancel
func ferry_cancel(h C.ferry_handle) C.int {
	_, err := produce(h, func(_ context.Context, a *instance, r *agent.Request) (struct{}, error) {
		return struct{}{}, a.CancelXferReq(r)
	})
	return result(err)
}

//export ferry_stream_wait
func ferry_stream_wait(h C.ferry_handle, stream C.uintptr_t) C.int {
	return ferry_stream_wait_for(h, stream, -1)
}

//export ferry_stream_wait_for
func ferry_stream_wait_for(h C.ferry_handle, stream C.uintptr_t, seconds C.double) C.int {
	_, r, err := find[*agent.Request](h)
	if err != nil {
		return result(err)
	}
	ctx, cancel := within(seconds)
	defer cancel()
	return waited(r.StreamWait(ctx, uintptr(stream)))
}

// take removes the handle of a list, a request or a call.
func take(h C.ferry_handle) (o object, ok bool) {
	handles.Lock()
	defer handles.Unlock()
	o = handles.objects[h]
	if ok = o.value != nil && o.value != o.owner; ok {
		delete(handles.objects, h)
	}
	if c, isCall := o.value.(*call); isCall {
		c.cancel()
	}
	return o, ok
}

//export ferry_release
func ferry_release(h C.ferry_handle) C.int {
	o, ok := take(h)
	if !ok {
		return result(errHandle)
	} else if r, isRequest := o.value.(*agent.Request); isRequest {
		return result(o.owner.ReleaseXferReq(r))
	}
	return C.FERRY_OK
}

//export ferry_try_release
func ferry_try_release(h C.ferry_handle) C.int {
	if a, r, err := find[*agent.Request](h); err == nil {
		if state, _ := a.GetXferStatus(r); state == xfer.InProgress {
			return C.FERRY_IN_PROGRESS
		}
	}
	return ferry_release(h)
}

//export ferry_forget
func ferry_forget(h C.ferry_handle) {
	o, _ := take(h)
	if r, isRequest := o.value.(*agent.Request); isRequest {
		if state, _ := o.owner.GetXferStatus(r); state != xfer.InProgress {
			_ = o.owner.ReleaseXferReq(r) // it has nothing to cancel, and its plan can be reused
		}
	}
}

//export ferry_get_telemetry
func ferry_get_telemetry(h C.ferry_handle, out *C.ferry_telemetry) C.int {
	return with(h, func(a *instance, r *agent.Request) error {
		t, err := a.GetXferTelemetry(r)
		*out = C.ferry_telemetry{
			C.int64_t(t.Start.UnixNano()), C.int64_t(t.Post), C.int64_t(t.Duration), C.int64_t(t.Bytes), C.int64_t(t.Descs), C.int64_t(t.Segments),
		}
		return err
	})
}

//export ferry_get_path
func ferry_get_path(h C.ferry_handle, out *C.ferry_bytes) C.int {
	path, err := produce(h, func(_ context.Context, _ *instance, r *agent.Request) (xfer.Path, error) { return r.Path(), nil })
	if err == nil {
		err = giveJSON(out, path)
	}
	return result(err)
}

//export ferry_estimate
func ferry_estimate(h C.ferry_handle) C.int64_t {
	cost, err := produce(h, func(ctx context.Context, a *instance, r *agent.Request) (time.Duration, error) {
		return a.EstimateXferCost(ctx, r)
	})
	return cmp.Or(C.int64_t(result(err)), C.int64_t(cost))
}
