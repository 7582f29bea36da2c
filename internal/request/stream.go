package request

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/option"
	"github.com/ferryxfer/ferry/internal/spin"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// readiness is the CUDA work that a posting waits for; its zero value is none.
// The wait is on the host, so that it serves every backend, holds up no other
// request, and can be cancelled.
type readiness struct {
	driver cuda.Driver
	events []cuda.Event
	own    bool
}

// streamsFor returns what an application's handle stands for. A default stream is
// that of each GPU that holds the local memory. For DRAM it is that of each on which
// this process works, since the kernel that fills the memory could be on any of them.
func streamsFor(driver cuda.Driver, plan *backend.Plan, handle uintptr) (streams []cuda.Stream, err error) {
	devices := []int{0}
	if (cuda.Stream{Handle: handle}).IsDefault() {
		if devices = nil; plan.LocalKind != memreg.VRAM || len(plan.Local) == 0 {
			devices = cuda.InUse(driver)
		}
		for _, r := range plan.Local {
			if r.Kind == memreg.VRAM && !slices.Contains(devices, r.Device) {
				devices = append(devices, r.Device)
			}
		}
	}
	for _, device := range devices {
		s := cuda.Stream{Device: device, Handle: handle}
		streams, err = append(streams, s), cmp.Or(err, driver.CheckNotCapturing(s))
	}
	return streams, err
}

func watch(after option.After, plan *backend.Plan) (w readiness, err error) {
	if w.driver, err = cuda.Open(); err != nil {
		return readiness{}, xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	}
	var streams []cuda.Stream
	if w.own = after.Kind == option.AfterStream; w.own {
		streams, err = streamsFor(w.driver, plan, after.Handle)
	} else {
		w.events = []cuda.Event{cuda.Event(after.Handle)}
		_, err = w.driver.Fired(w.events[0])
	}
	for i := 0; i < len(streams) && err == nil; i++ {
		var event cuda.Event
		if event, err = w.driver.Record(streams[i]); err == nil {
			w.events = append(w.events, event)
		}
	}
	if err != nil {
		w.close()
		return w, xfer.Errorf(xfer.ErrInvalid, "the stream or event: %w", err)
	}
	return w, nil
}

func (w *readiness) wait(ctx context.Context) error {
	for _, event := range w.events {
		if err := cuda.Await(ctx, w.driver, event, spin.Brief); err != nil {
			return xfer.Errorf(xfer.ErrFault, "%w", err)
		}
	}
	return context.Cause(ctx)
}

func (w *readiness) close() {
	if w.driver == nil {
		return
	}
	for i := 0; w.own && i < len(w.events); i++ {
		_ = w.driver.DestroyEvent(w.events[i]) // fails only if the context is dead
	}
	*w = readiness{}
}

// StreamWait orders a stream's later work after the posting in progress: by an
// event if a GPU has been given all of it, and otherwise by waiting for its end.
func (r *Request) StreamWait(ctx context.Context, stream uintptr) error {
	ordered, err := r.order(stream)
	if ordered || err != nil {
		return err
	}
	if err := r.Wait(ctx); errors.Is(err, xfer.ErrActive) {
		return err
	}
	return nil
}

func (r *Request) order(stream uintptr) (ordered bool, err error) {
	driver, absent := cuda.Open()
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.posting == 0:
		return false, r.wrap(xfer.ErrNotPosted)
	case absent != nil: // with no CUDA, the caller's own later work is all there is to order
		return false, nil
	case r.plan == nil:
		return true, nil
	}
	streams, err := streamsFor(driver, &r.plan.Plan, stream)
	if ordered = !r.active(); err == nil && !ordered {
		if ordered, err = r.engine.GPUs.Order(&r.job, streams); ordered {
			r.retries = maxRetries // the stream would not wait for another run
		}
	}
	if err != nil {
		return false, r.wrap(xfer.Errorf(xfer.ErrInvalid, "the stream: %w", err))
	}
	return ordered, nil
}
