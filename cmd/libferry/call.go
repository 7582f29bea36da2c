package main

// #include "shim.h"
import "C"

import (
	"context"
	"runtime"
	"sync"

	"github.com/ferryxfer/ferry/xfer"
)

// call is one use of a function that may wait, run apart from the thread that asked for it.
type call struct {
	target object
	ctx    context.Context
	cancel context.CancelFunc
	start  sync.Once
	done   chan struct{}
	// These are set before done is closed.
	value any
	err   error
}

var errRunning = xfer.Errorf(xfer.ErrActive, "the call has not ended")

//export ferry_call_new
func ferry_call_new(h C.ferry_handle, seconds C.double) C.ferry_handle {
	a, target, err := find[any](h)
	if err != nil {
		return C.ferry_handle(result(err))
	}
	c := &call{target: object{a, target}, done: make(chan struct{})}
	if c.ctx, c.cancel = within(seconds); seconds < 0 { // that context cannot be cancelled
		c.ctx, c.cancel = context.WithCancel(c.ctx)
	}
	return newHandle(nil, c, nil) // with no owner, it outlives a Close and can report on it
}

//export ferry_call_stop
func ferry_call_stop(h C.ferry_handle) C.int {
	return with(h, func(_ *instance, c *call) error {
		c.cancel()
		return nil
	})
}

func (c *call) ended() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func (c *call) wait(ctx context.Context) C.int {
	select {
	case <-c.done:
	case <-ctx.Done():
	}
	if !c.ended() {
		return C.FERRY_IN_PROGRESS
	}
	return result(c.err)
}

// produce runs f, which may wait, on the object behind a handle. For a call's handle it
// starts f the first time, and returns errRunning until f has ended. So f must not use C's memory.
func produce[T, R any](h C.ferry_handle, f func(context.Context, *instance, T) (R, error)) (value R, err error) {
	_, c, err := find[*call](h)
	if err != nil {
		a, target, err := find[T](h)
		if err != nil {
			return value, err
		}
		return f(context.Background(), a, target)
	}
	target, ok := c.target.value.(T)
	if !ok {
		return value, errHandle
	}
	c.start.Do(func() {
		go func() {
			defer close(c.done)
			c.value, c.err = f(c.ctx, c.target.owner, target)
		}()
		runtime.Gosched() // a function that has nothing to wait for often ends meanwhile
	})
	if !c.ended() {
		return value, errRunning
	}
	if value, ok = c.value.(R); !ok {
		return value, errHandle
	}
	return value, c.err
}

// await is produce for a function with no result.
func await[T any](h C.ferry_handle, f func(context.Context, T) error) C.int {
	_, err := produce(h, func(ctx context.Context, _ *instance, target T) (struct{}, error) { return struct{}{}, f(ctx, target) })
	return result(err)
}
