// Package wait has the two ways in which ferry's control code waits: for a change
// of state under a lock, and within a deadline whose error is typed.
package wait

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/xfer"
)

// Signal is a condition variable whose waits can be cancelled. The lock that
// guards the state also guards the Signal. Its zero value is ready.
type Signal struct{ changed chan struct{} }

// Broadcast wakes every waiter.
func (s *Signal) Broadcast() {
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// Next returns a channel that the next Broadcast closes.
func (s *Signal) Next() <-chan struct{} {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.changed
}

// Until returns nil once ready reports true, or else the cause that ended ctx.
// The caller holds mu, which is released while it waits.
func (s *Signal) Until(ctx context.Context, mu sync.Locker, ready func() bool) error {
	for !ready() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		changed := s.Next()
		mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		mu.Lock()
	}
	return nil
}

// Bounded returns a context that also ends with closing and, unless ctx has a
// deadline of its own, after d. Its cause wraps one of package xfer's sentinels.
func Bounded(ctx, closing context.Context, d time.Duration) (context.Context, func()) {
	out, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	stops := []func() bool{
		context.AfterFunc(ctx, func() { cancel(Error(ctx)) }),
		context.AfterFunc(closing, func() { cancel(xfer.ErrClosed) }),
	}
	if _, has := ctx.Deadline(); !has {
		stops = append(stops, time.AfterFunc(d, func() { cancel(xfer.Errorf(xfer.ErrTimeout, "after %v", d)) }).Stop)
	}
	return out, func() {
		for _, stop := range stops {
			stop()
		}
		cancel(nil)
	}
}

// Error adds the matching sentinel to an ended context's error.
func Error(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("%w: %w", xfer.ErrTimeout, ctx.Err())
	}
	return fmt.Errorf("%w: %w", xfer.ErrCanceled, ctx.Err())
}
