//go:build cgo

package ucx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/ucp"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/xfer"
)

// dialer connects to the peer's worker once for a link, however many requests
// are waiting. After a failure the next backend takes over, and later attempts
// run in the background, since one can take seconds.
type dialer struct {
	result atomic.Pointer[dialed]

	mu      sync.Mutex
	attempt chan struct{} // closed when the one under way ends
	running sync.WaitGroup
}

type dialed struct {
	worker *worker
	err    error
	retry  backend.Backoff
}

// worker returns the connected worker, or nil.
func (d *dialer) worker() *worker {
	if r := d.result.Load(); r != nil {
		return r.worker
	}
	return nil
}

// dialed returns the worker, the reason why there is none, or ErrUnprepared.
func (c *conn) dialed() (*worker, error) {
	r := c.out.result.Load()
	switch {
	case c.off != nil:
		return nil, c.off
	case r == nil:
		return nil, backend.ErrUnprepared
	case r.err != nil && errors.Is(r.retry.Err(), backend.ErrUnprepared):
		c.startDial(r)
	}
	return r.worker, r.err
}

// dial is dialed, after waiting for the first attempt.
func (c *conn) dial(ctx context.Context) (*worker, error) {
	if attempt := c.startDial(nil); attempt != nil {
		select {
		case <-attempt:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	r := c.out.result.Load()
	return r.worker, r.err
}

// startDial returns the attempt that follows last, or nil if that one has ended.
func (c *conn) startDial(last *dialed) <-chan struct{} {
	d := &c.out
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.result.Load() != last {
		return nil
	} else if d.attempt == nil {
		d.attempt = make(chan struct{})
		d.running.Go(func() {
			result := new(dialed)
			if result.worker, result.err = c.connectToPeer(); result.err != nil {
				result.retry = cmp.Or(last, result).retry.Next(result.err)
			}
			d.mu.Lock()
			defer d.mu.Unlock()
			d.result.Store(result)
			close(d.attempt)
			d.attempt = nil
		})
	}
	return d.attempt
}

func (c *conn) connectToPeer() (*worker, error) {
	if err := c.start(); err != nil {
		return nil, err
	}
	var grant []byte
	var refusal error
	err := c.peer.Control.RequestGrants(c.peer.Context, []backend.GrantRequest{{Part: partWorker}}, func(_ int, g backend.Grant, err error) {
		if grant = g.Data; err != nil {
			refusal = fmt.Errorf("at the peer: %w", err)
		}
	})
	if err = cmp.Or(err, refusal); err != nil {
		return nil, err
	}
	return c.connect(grant)
}

func (d *dialer) close() {
	d.running.Wait()
	if w := d.worker(); w != nil {
		w.close()
	}
}

// connect makes a worker that is connected to a site, and proves it with a read.
func (c *conn) connect(encoded []byte) (*worker, error) {
	var s site
	if err := wire.Unmarshal(encoded, &s); err != nil {
		return nil, err
	}
	w, err := c.newWorker()
	if err != nil {
		return nil, err
	}
	if err := c.prove(w, &s); err != nil {
		w.close()
		return nil, fmt.Errorf("cannot reach the peer's UCX worker: %w; check that UCX_NET_DEVICES names devices on one fabric at both ends", err)
	}
	return w, nil
}

func (c *conn) prove(w *worker, s *site) error {
	var key ucp.Key
	err := w.locked(func() (err error) { return w.ucp.Connect(s.Worker) })
	if err == nil {
		key, err = w.unpack(s.Key)
	}
	if err != nil {
		return err
	}
	defer w.destroy(key)
	limit := c.host.Timeout / 2 // which leaves the next backend its turn
	ctx, cancel := context.WithTimeoutCause(c.peer.Context, limit, fmt.Errorf("no answer in %v", limit))
	defer cancel()
	defer context.AfterFunc(ctx, func() { w.fail(context.Cause(ctx)) })()
	scratch := c.registered.Value(c.probe)
	if err := new(copier).copy(w, xfer.Read, ucp.Op{Local: c.probe.Addr + 2048, Remote: s.Addr, Len: 8, Mem: scratch.mem, Key: key}); err != nil {
		return err
	}
	return w.locked(func() error {
		names := w.ucp.Transports()
		w.detail = ", over " + cmp.Or(strings.Join(names, " and "), "an unknown transport")
		w.emulated, w.proven = len(names) > 0 && strings.HasPrefix(names[0], "tcp"), true
		return nil
	})
}
