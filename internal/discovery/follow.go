package discovery

import (
	"container/list"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

const (
	// maxGone is how many entries of peers that have gone are still followed. Beyond
	// it, the one that has been gone longest is dropped.
	maxGone = 4 * xfer.MaxPeers
	// retryInterval is the time between dials of a live peer that has no entry, and
	// between loads of an entry that the agent has refused.
	retryInterval = 5 * time.Second
)

// follower follows one entry. It is in one of four states:
//
//   - pending: a goroutine watches for Follow, and it is not yet in Directory.followers.
//   - watching: a goroutine loads each change.
//   - parked: the peer has gone, and the service's Notifier will start a new goroutine.
//   - dropped: for good.
//
// Directory.mu guards all but name and label.
type follower struct {
	name, label string
	stop        func()        // ends the goroutine or the wait for the Notifier; nil once dropped
	done        chan struct{} // closed when the goroutine has ended; nil while parked
	gone        *list.Element // its place in Directory.gone, if it has one
}

var errNoEntry = xfer.Errorf(xfer.ErrUnknownPeer, "the directory has nothing under that name and label")

// Follow waits until the peer's entry has been loaded. From then on it loads the peer's
// changes and restarts, and forgets a run that has died or withdrawn, until Unfollow.
func (d *Directory) Follow(ctx context.Context, name, label string) error {
	f, outcomes := &follower{name: name, label: label}, make(chan error, 1)
	d.mu.Lock()
	d.start(f, outcomes)
	d.mu.Unlock()
	err := d.awaitLoad(ctx, outcomes)
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil || slices.Contains(d.followers[name], f) { // it may have loaded just as ctx ended
		return nil
	}
	d.drop(f)
	return err
}

func (d *Directory) awaitLoad(ctx context.Context, outcomes <-chan error) error {
	for last := errNoAnswer; ; {
		select {
		case last = <-outcomes:
			// These three can pass: the directory comes back, or the peer's next run publishes.
			if !errors.Is(last, xfer.ErrTimeout) && !errors.Is(last, xfer.ErrUnknownPeer) && !errors.Is(last, xfer.ErrStale) {
				return last
			}
		case <-ctx.Done():
			return xfer.Errorf(context.Cause(ctx), "%w", last)
		case <-d.ctx.Done():
			return xfer.Errorf(xfer.ErrClosed, "%w", last)
		}
	}
}

// Unfollow stops following the peer under every label. Once it returns, only a call
// of Follow that has yet to return loads or forgets the peer.
func (d *Directory) Unfollow(name string) {
	d.mu.Lock()
	running := d.dropAll(name)
	d.mu.Unlock()
	for _, done := range running {
		<-done
	}
}

// start gives f a goroutine, unless the directory has stopped. It needs mu.
func (d *Directory) start(f *follower, outcomes chan error) {
	if d.ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithCancel(d.ctx)
	done := make(chan struct{})
	f.stop, f.done = cancel, done
	d.goroutines.Go(func() {
		defer close(done)
		d.watch(ctx, f, outcomes)
	})
}

// watch acts on f's entry until ctx ends. If f is pending, outcomes has one slot, and holds the latest.
func (d *Directory) watch(ctx context.Context, f *follower, outcomes chan error) {
	entries := make(chan metadata.Entry)
	d.goroutines.Go(func() {
		d.service.Watch(ctx, f.name, f.label, func(e metadata.Entry) {
			select {
			case entries <- e:
			case <-ctx.Done():
			}
		})
	})
	var (
		run    Run            // the one that was last loaded, until it is forgotten
		latest metadata.Entry // without an error
		retry  <-chan time.Time
	)
	for {
		e := latest
		select {
		case e = <-entries:
		case <-retry:
		case <-ctx.Done():
		}
		if e.Err == nil {
			latest, retry = e, nil
		}
		err := e.Err
		switch {
		case ctx.Err() != nil:
			return
		case err != nil:
		case e.Blob != nil:
			var loaded Run
			if loaded, err = d.agent.Load(e.Blob, f.name); err == nil {
				run = loaded
				if replaced := d.markLoaded(ctx, f); replaced != nil {
					<-replaced // so that Unfollow, which waits for f, waits for it too
				}
			} else if !errors.Is(err, xfer.ErrBadMetadata) {
				retry = time.After(retryInterval)
			}
		case outcomes != nil:
			err = errNoEntry
		case run != nil && !e.Withdrawn && run.Answers(ctx): // it has only lost the directory
			retry = time.After(retryInterval)
		default:
			if run != nil {
				run.Forget()
			}
			run = nil
			d.markGone(ctx, f)
		}
		if outcomes != nil {
			select {
			case <-outcomes: //nolint:errcheck // the new outcome supersedes it
			default:
			}
			if outcomes <- err; err == nil {
				outcomes = nil
			}
		}
	}
}

// markLoaded records that f's peer is there. A pending f replaces an earlier follower
// of its entry, whose done channel is returned.
func (d *Directory) markLoaded(ctx context.Context, f *follower) (replaced <-chan struct{}) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if ctx.Err() != nil {
		return nil
	}
	d.unlistGone(f)
	if i := slices.IndexFunc(d.followers[f.name], func(other *follower) bool { return other.label == f.label }); i >= 0 {
		earlier := d.followers[f.name][i]
		if earlier == f {
			return nil
		}
		d.drop(earlier)
		replaced = earlier.done
	}
	d.followers[f.name] = append(d.followers[f.name], f)
	return replaced
}

// markGone records that f's peer has gone, and parks f if the service can say when the peer is back.
func (d *Directory) markGone(ctx context.Context, f *follower) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	if f.gone == nil {
		f.gone = d.gone.PushBack(f)
	}
	if d.gone.Len() > maxGone {
		d.drop(d.gone.Front().Value.(*follower))
	}
	if notifier, ok := d.service.(metadata.Notifier); ok {
		stopWatching := f.stop
		f.stop, f.done = notifier.AfterPublish(f.name, f.label, func() { d.unpark(f) }), nil
		stopWatching()
	}
}

func (d *Directory) unpark(f *follower) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if f.stop != nil {
		f.stop()
		d.start(f, nil)
	}
}

// dropAll drops the peer's followers, and returns what to wait on for their goroutines. It needs mu.
func (d *Directory) dropAll(name string) (running []<-chan struct{}) {
	for _, f := range slices.Clone(d.followers[name]) {
		if d.drop(f); f.done != nil {
			running = append(running, f.done)
		}
	}
	return running
}

// drop ends f, whatever its state. It needs mu.
func (d *Directory) drop(f *follower) {
	if f.stop != nil {
		f.stop()
		f.stop = nil
	}
	d.unlistGone(f)
	if d.followers[f.name] = slices.DeleteFunc(d.followers[f.name], func(other *follower) bool { return other == f }); len(d.followers[f.name]) == 0 {
		delete(d.followers, f.name)
	}
}

func (d *Directory) unlistGone(f *follower) {
	if f.gone != nil {
		d.gone.Remove(f.gone)
		f.gone = nil
	}
}
