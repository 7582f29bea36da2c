//go:build cgo

package ucx

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/ucp"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// dialer connects to the peer's worker once for a link, however many requests
// are waiting. A failure stands until the link ends, and the next backend takes over.
type dialer struct {
	once   sync.Once
	done   chan struct{}
	result atomic.Pointer[dialed]
}

type dialed struct {
	worker *worker
	err    error
}

// check returns the worker, the reason why there is none, or ErrUnprepared.
func (d *dialer) check() (*worker, error) {
	if r := d.result.Load(); r != nil {
		return r.worker, r.err
	}
	return nil, backend.ErrUnprepared
}

// dial asks about the region only because an ask needs one.
func (c *conn) dial(ctx context.Context, about *memreg.Region) (*worker, error) {
	d := &c.out
	if d.result.Load() == nil {
		var grant []byte
		refusal := c.start()
		if refusal == nil {
			if err := c.peer.Control.Ask(ctx, Name, []backend.Ask{{Region: about, Part: partWorker}}, func(_ int, g backend.Grant, err error) {
				if grant = g.Data; err != nil {
					refusal = fmt.Errorf("at the peer: %w", err)
				}
			}); err != nil {
				return nil, err
			}
		}
		d.once.Do(func() {
			d.done = make(chan struct{})
			go func() {
				defer close(d.done)
				result := &dialed{err: refusal}
				if refusal == nil {
					result.worker, result.err = c.connect(grant)
				}
				d.result.Store(result)
			}()
		})
		select {
		case <-d.done:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	return d.check()
}

func (d *dialer) close() {
	if d.done == nil {
		return
	}
	<-d.done
	if w, _ := d.check(); w != nil {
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
	scratch, _ := c.registered(c.probe)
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
