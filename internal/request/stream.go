package request

import (
	"context"
	"errors"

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
	event  cuda.Event
	own    bool
}

func streamFor(plan *backend.Plan, handle uintptr) cuda.Stream {
	s := cuda.Stream{Handle: handle}
	if plan.LocalKind == memreg.VRAM && len(plan.Local) > 0 {
		s.Device = plan.Local[0].Device
	}
	return s
}

func watch(after option.After, plan *backend.Plan) (readiness, error) {
	driver, err := cuda.Open()
	if err != nil {
		return readiness{}, xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	}
	w := readiness{driver, cuda.Event(after.Handle), after.Kind == option.AfterStream}
	if w.own {
		w.event, err = driver.Record(streamFor(plan, after.Handle))
	} else {
		_, err = driver.Fired(w.event)
	}
	if err != nil {
		return readiness{}, xfer.Errorf(xfer.ErrInvalid, "the stream or event: %w", err)
	}
	return w, nil
}

func (w readiness) wait(ctx context.Context) error {
	if w.driver == nil {
		return nil
	}
	if err := cuda.Await(ctx, w.driver, w.event, spin.Brief); err != nil {
		return xfer.Errorf(xfer.ErrFault, "%w", err)
	}
	return context.Cause(ctx)
}

func (w *readiness) close() {
	if w.own {
		_ = w.driver.DestroyEvent(w.event) // fails only if the context is dead
	}
	*w = readiness{}
}

// StreamWait orders a stream's later work after the posting in progress.
func (r *Request) StreamWait(ctx context.Context, _ uintptr) error {
	if err := r.Wait(ctx); errors.Is(err, xfer.ErrActive) || errors.Is(err, xfer.ErrNotPosted) {
		return err
	}
	return nil
}
