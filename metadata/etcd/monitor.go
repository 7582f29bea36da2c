package etcd

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// probeInterval is the time between looks at etcd's revision.
const probeInterval = 5 * pause

// monitor is the work that all calls of Watch and AfterPublish share, in a goroutine
// that runs while there are any. It watches for entries that appear. It also tells
// the watches when to start again: if etcd has lost its data, they would wait in
// silence for revisions that it has yet to reach.
type monitor struct {
	mu      sync.Mutex // guards the rest; never held across a call to etcd or to a waiter
	users   int
	stop    context.CancelFunc
	doubt   chan struct{}        // closed and replaced when the watches must start again
	waiters map[string][]*waiter // by arrival key
	// unchecked holds the waiters whose entries may have appeared before they began to wait.
	unchecked map[*waiter]struct{}
	added     chan struct{} // one slot, filled when unchecked grows; each goroutine has its own
}

// waiter is one call of AfterPublish.
type waiter struct {
	name, label string
	notify      func()
}

// useMonitor keeps the monitor running until release is called.
func (d *Directory) useMonitor() (release func()) {
	m := &d.monitor
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.users++; m.users == 1 {
		ctx, stop := context.WithCancel(d.client.Ctx())
		added := make(chan struct{}, 1)
		m.stop, m.added, m.doubt = stop, added, make(chan struct{})
		m.waiters, m.unchecked = map[string][]*waiter{}, map[*waiter]struct{}{}
		go func() {
			for ctx.Err() == nil {
				d.watchArrivals(ctx, added)
				sleep(ctx, pause/4)
			}
		}()
	}
	return m.release
}

func (m *monitor) release() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.users--; m.users == 0 {
		m.stop()
	}
}

// doubts returns a channel that is closed when a watch that begins now may have missed something.
func (m *monitor) doubts() <-chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.doubt
}

func (m *monitor) restartWatches() {
	m.mu.Lock()
	defer m.mu.Unlock()
	close(m.doubt)
	m.doubt = make(chan struct{})
}

// AfterPublish implements metadata.Notifier. It costs etcd one read.
func (d *Directory) AfterPublish(name, label string, f func()) (stop func()) {
	m, key, w := &d.monitor, d.arrivalKey(name, label), &waiter{name, label, f}
	release := d.useMonitor()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.waiters[key], m.unchecked[w] = append(m.waiters[key], w), struct{}{}
	select {
	case m.added <- struct{}{}:
	default:
	}
	return func() {
		defer release()
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.unchecked, w)
		if m.waiters[key] = slices.DeleteFunc(m.waiters[key], func(other *waiter) bool { return other == w }); len(m.waiters[key]) == 0 {
			delete(m.waiters, key)
		}
	}
}

func (m *monitor) arrived(key string) {
	m.mu.Lock()
	waiters := m.waiters[key]
	delete(m.waiters, key)
	m.mu.Unlock()
	for _, w := range waiters {
		w.notify()
	}
}

// watchArrivals runs until something may have been missed: the connection has changed
// its state, a call has failed, or the revision has gone back, as it can behind a proxy.
func (d *Directory) watchArrivals(ctx context.Context, added <-chan struct{}) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if conn := d.client.ActiveConnection(); conn != nil { // an embedded server has none
		state := conn.GetState()
		go func() {
			conn.WaitForStateChange(ctx, state)
			cancel()
		}()
	}
	found, err := d.get(ctx, d.arrivals(), clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return
	}
	d.monitor.restartWatches()
	for _, kv := range found.Kvs {
		d.monitor.arrived(string(kv.Key))
	}
	revision := found.Header.Revision
	events := d.startWatch(ctx, d.arrivals(), clientv3.WithPrefix(), clientv3.WithFilterDelete(), clientv3.WithRev(revision+1))
	probe := time.NewTicker(probeInterval)
	defer probe.Stop()
	for d.checkNewWaiters(ctx) == nil {
		select {
		case <-added:
		case batch, open := <-events:
			if !open || batch.Err() != nil {
				return
			}
			for _, event := range batch.Events {
				d.monitor.arrived(string(event.Kv.Key))
			}
		case <-probe.C:
			// A failure proves nothing, and starting every watch again would add to the load of a slow etcd.
			if found, err := d.get(ctx, d.arrivals()); err == nil {
				if found.Header.Revision < revision {
					return
				}
				revision = found.Header.Revision
			}
		}
	}
}

// checkNewWaiters reads the entry of each, once. The watch on arrivals covers what comes later.
func (d *Directory) checkNewWaiters(ctx context.Context) error {
	m := &d.monitor
	m.mu.Lock()
	waiters := slices.Collect(maps.Keys(m.unchecked))
	m.mu.Unlock()
	for _, w := range waiters {
		found, err := d.get(ctx, d.key(w.name, "entry", w.label))
		if err != nil {
			return err
		}
		m.mu.Lock()
		delete(m.unchecked, w)
		m.mu.Unlock()
		if len(found.Kvs) > 0 {
			if entry, ok := parseManifest(found.Kvs[0].Value); !ok || entry.Sum != "" {
				m.arrived(d.arrivalKey(w.name, w.label))
			}
		}
	}
	return nil
}
