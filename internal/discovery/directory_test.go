package discovery

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// world is a fake service and a fake agent. An entry's key is its name and label, joined.
type world struct {
	mu        sync.Mutex
	entries   map[string]metadata.Entry
	listeners map[string]map[*func()]bool // called, under mu, when an entry changes
	writes    int
	down      bool

	version uint64
	changed chan struct{}
	loaded  map[string]string // blobs, by name
	alive   map[string]bool   // by blob
	refusal error
}

// with runs f under the lock, at a moment when everything else is idle.
func (w *world) with(f func()) {
	synctest.Wait()
	w.mu.Lock()
	f()
	w.mu.Unlock()
	synctest.Wait()
}

func (w *world) store(key string, e metadata.Entry) {
	w.entries[key] = e
	for f := range w.listeners[key] {
		(*f)()
	}
}

func (w *world) set(key string, e metadata.Entry) { w.with(func() { w.store(key, e) }) }

// listen calls f now and at each change.
func (w *world) listen(key string, f func()) (stop func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.listeners[key] == nil {
		w.listeners[key] = map[*func()]bool{}
	}
	w.listeners[key][&f] = true
	f()
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if delete(w.listeners[key], &f); len(w.listeners[key]) == 0 {
			delete(w.listeners, key)
		}
	}
}

func (w *world) Publish(_ context.Context, card *metadata.Card, label string, blob []byte) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.down {
		return xfer.ErrTimeout
	}
	w.writes++
	w.store(card.Name+label, metadata.Entry{Blob: blob, Withdrawn: blob == nil})
	return nil
}

func (w *world) Release(context.Context, *metadata.Card) {}

func (w *world) Watch(ctx context.Context, name, label string, f func(metadata.Entry)) {
	entries := make(chan metadata.Entry, 16)
	defer w.listen(name+label, func() { entries <- w.entries[name+label] })()
	for {
		select {
		case e := <-entries:
			f(e)
		case <-ctx.Done():
			return
		}
	}
}

type notifier struct{ *world }

func (w notifier) AfterPublish(name, label string, f func()) func() {
	f = sync.OnceFunc(f)
	return w.listen(name+label, func() {
		if w.entries[name+label].Blob != nil {
			go f()
		}
	})
}

func (w *world) Encode(scope *memreg.List) ([]byte, error) {
	return fmt.Append(nil, w.Version(), scope != nil), nil
}

func (w *world) Version() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.version
}

func (w *world) Changed() <-chan struct{} { return w.changed }

func (w *world) register() {
	w.with(func() { w.version++ })
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

func (w *world) Load(blob []byte, want string) (Run, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.refusal != nil {
		return nil, w.refusal
	}
	w.loaded[want] = string(blob)
	return fakeRun{w, want, string(blob)}, nil
}

type fakeRun struct {
	*world
	name, blob string
}

func (r fakeRun) Answers(context.Context) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.alive[r.blob]
}

func (r fakeRun) Forget() {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.loaded, r.name)
}

func (w *world) known(name string) (blob string) {
	w.with(func() { blob = w.loaded[name] })
	return blob
}

func (w *world) stored(key string) (blob string) {
	w.with(func() { blob = string(w.entries[key].Blob) })
	return blob
}

func entry(blob string) metadata.Entry { return metadata.Entry{Blob: []byte(blob)} }

// simulate runs test in virtual time, and checks that Stop leaves nothing behind.
func simulate(t *testing.T, notifies bool, test func(*testing.T, *world, *Directory)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{
			entries: map[string]metadata.Entry{}, listeners: map[string]map[*func()]bool{},
			changed: make(chan struct{}, 1), loaded: map[string]string{}, alive: map[string]bool{},
		}
		var service metadata.Directory = w
		if notifies {
			service = notifier{w}
		}
		d := NewDirectory(service, &metadata.Card{Name: "self"}, time.Second, w)
		defer func() {
			d.Stop()
			assert.Empty(t, w.listeners)
			assert.Empty(t, d.followers)
			assert.Zero(t, d.gone.Len())
		}()
		test(t, w, d)
	})
}

func withAndWithoutNotifier(t *testing.T, test func(*testing.T, *world, *Directory)) {
	for _, notifies := range []bool{false, true} {
		t.Run(fmt.Sprint("notifier=", notifies), func(t *testing.T) { simulate(t, notifies, test) })
	}
}

func TestNoService(t *testing.T) {
	d := NewDirectory(nil, nil, 0, nil)
	d.Unfollow("a")
	d.Stop()
	d.Release(t.Context())
}

func TestFullMetadataStaysCurrent(t *testing.T) {
	simulate(t, false, func(t *testing.T, w *world, d *Directory) {
		require.NoError(t, d.Publish(t.Context(), nil, ""))
		require.NoError(t, d.Publish(t.Context(), &memreg.List{}, "/part"))
		w.register()
		assert.Equal(t, "1 false", w.stored("self"))

		w.with(func() { w.version++ }) // as when an address changes
		time.Sleep(time.Hour)
		assert.Equal(t, "2 false", w.stored("self"))
		w.with(func() { assert.Equal(t, 4, w.writes, "nothing is written while idle") })

		for range 1000 {
			w.register()
			time.Sleep(time.Millisecond)
		}
		w.with(func() { assert.Less(t, w.writes, 60, "fast changes share writes") })

		w.with(func() { w.down = true })
		w.register()
		time.Sleep(time.Minute)
		w.with(func() { w.down = false })
		time.Sleep(2 * time.Second)
		assert.Equal(t, "1003 false", w.stored("self"))
		assert.Equal(t, "0 true", w.stored("self/part"))

		w.with(func() { w.down = true })
		require.ErrorIs(t, d.Unpublish(t.Context()), xfer.ErrTimeout)
		w.with(func() { w.down = false })
		require.NoError(t, d.Unpublish(t.Context()))
		w.register()
		time.Sleep(time.Minute)
		assert.Empty(t, w.stored("self")+w.stored("self/part"))
	})
}

func TestAPeersLife(t *testing.T) {
	withAndWithoutNotifier(t, func(t *testing.T, w *world, d *Directory) {
		time.AfterFunc(time.Minute, func() { _ = w.Publish(t.Context(), &metadata.Card{Name: "a"}, "", []byte("first")) })
		for range 3 {
			require.NoError(t, d.Follow(t.Context(), "a", ""))
		}
		w.with(func() { assert.Len(t, w.listeners["a"], 1) })

		w.set("a", metadata.Entry{Err: xfer.ErrTimeout})
		assert.Equal(t, "first", w.known("a"), "we have lost the directory")
		w.with(func() { w.alive["first"] = true })
		w.set("a", metadata.Entry{})
		time.Sleep(time.Hour)
		assert.Equal(t, "first", w.known("a"), "it has lost the directory")
		w.with(func() { clear(w.alive) })
		time.Sleep(retryInterval)
		assert.Empty(t, w.known("a"), "it has died")

		w.with(func() { w.alive["second"], w.refusal = true, xfer.ErrLimit })
		w.set("a", entry("second"))
		w.with(func() { w.refusal = nil })
		time.Sleep(retryInterval)
		assert.Equal(t, "second", w.known("a"), "it has restarted")
		w.set("a", metadata.Entry{Withdrawn: true})
		assert.Empty(t, w.known("a"), "it has withdrawn")

		d.Unfollow("a")
		w.set("a", entry("third"))
		assert.Empty(t, w.known("a"))
	})
}

func TestFollowSaysWhyItFailed(t *testing.T) {
	simulate(t, true, func(t *testing.T, w *world, d *Directory) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		err := d.Follow(ctx, "a", "")
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, err, xfer.ErrUnknownPeer)

		w.set("a", entry("blob"))
		w.with(func() { w.refusal = xfer.ErrBadMetadata })
		require.ErrorIs(t, d.Follow(t.Context(), "a", ""), xfer.ErrBadMetadata)
		w.with(func() { assert.Empty(t, w.listeners) })

		time.AfterFunc(time.Second, d.Stop)
		require.ErrorIs(t, d.Follow(t.Context(), "b", ""), xfer.ErrClosed)
		require.ErrorIs(t, d.Follow(t.Context(), "b", ""), xfer.ErrClosed)
	})
}

func TestPeersThatHaveGoneAreBounded(t *testing.T) {
	simulate(t, true, func(t *testing.T, w *world, d *Directory) {
		goroutines := runtime.NumGoroutine()
		const extra = 100
		for i := range maxGone + extra {
			name := fmt.Sprint(i)
			w.set(name, entry("first"))
			require.NoError(t, d.Follow(t.Context(), name, ""))
			w.set(name, metadata.Entry{})
		}
		assert.Less(t, runtime.NumGoroutine(), goroutines+10)
		w.with(func() {
			assert.Empty(t, w.loaded)
			assert.Len(t, w.listeners, maxGone)
		})
		for name, want := range map[string]string{fmt.Sprint(extra - 1): "", fmt.Sprint(extra): "second"} {
			w.set(name, entry("second"))
			assert.Equal(t, want, w.known(name))
		}
	})
}
