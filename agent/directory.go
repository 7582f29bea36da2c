package agent

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// listing is the agent's dealings with Config.Directory.
type listing struct {
	publishing sync.Mutex      // keeps older metadata from overtaking newer
	labels     map[string]bool // that are published; "" is the full metadata
	republish  sync.Once

	mu      sync.Mutex
	follows map[string]map[string]context.CancelFunc // by peer and label
}

func (a *Agent) publish(ctx context.Context, scope *memreg.List, label string) error {
	l := &a.listing
	l.publishing.Lock()
	defer l.publishing.Unlock()
	if err := a.publishLocked(ctx, scope, label); err != nil {
		return err
	}
	if l.labels == nil {
		l.labels = map[string]bool{}
	}
	l.labels[label] = true
	l.republish.Do(func() { a.background.Go(a.republish) })
	return nil
}

func (a *Agent) publishLocked(ctx context.Context, scope *memreg.List, label string) error {
	blob, err := a.encodeMD(scope)
	if err != nil {
		return err
	}
	return a.config.Directory.Publish(ctx, &a.card, label, blob)
}

// republish follows the agent's registrations, resting so that a burst of them costs the directory little.
func (a *Agent) republish() {
	for l := &a.listing; ; {
		select {
		case <-a.memory.changed:
		case <-a.ctx.Done():
			return
		}
		began := time.Now()
		ctx, cancel := context.WithTimeout(a.ctx, a.config.Timeout)
		if l.publishing.Lock(); l.labels[""] {
			_ = a.publishLocked(ctx, nil, "") // the directory tries on, and says so
		}
		l.publishing.Unlock()
		cancel()
		select {
		case <-time.After(min(20*time.Millisecond+4*time.Since(began), time.Second)):
		case <-a.ctx.Done():
		}
	}
}

func (a *Agent) unpublish(ctx context.Context) (err error) {
	l := &a.listing
	l.publishing.Lock()
	defer l.publishing.Unlock()
	for label := range l.labels {
		err = cmp.Or(err, a.config.Directory.Publish(ctx, &a.card, label, nil))
	}
	clear(l.labels)
	return err
}

// follow returns once the entry has been loaded, and keeps loading it.
func (a *Agent) follow(ctx context.Context, name, label string) error {
	watching, stop := context.WithCancel(a.ctx)
	outcomes, returned := make(chan error), make(chan struct{})
	defer close(returned)
	a.background.Go(func() {
		var p *peer // the incarnation that was last loaded
		a.config.Directory.Watch(watching, name, label, func(e metadata.Entry) {
			err := a.heed(watching, name, e, &p)
			select {
			case outcomes <- err:
			case <-returned:
			}
		})
	})
	for last := xfer.Errorf(xfer.ErrTimeout, "the directory does not answer"); ; {
		select {
		case last = <-outcomes:
			if last == nil {
				a.listing.record(name, label, stop)
				return nil
			} else if errors.Is(last, xfer.ErrTimeout) || errors.Is(last, xfer.ErrUnknownPeer) || errors.Is(last, xfer.ErrStale) {
				continue
			}
		case <-ctx.Done():
			last = xfer.Errorf(context.Cause(ctx), "%w", last)
		}
		stop()
		return last
	}
}

// heed acts on what the directory now has for a peer.
func (a *Agent) heed(ctx context.Context, name string, e metadata.Entry, loaded **peer) error {
	switch p := *loaded; {
	case e.Err != nil:
		return e.Err
	case e.Blob != nil:
		_, err := a.loadMD(e.Blob, name)
		if err == nil {
			*loaded, err = a.peer(name)
		}
		return err
	case p == nil:
	case e.Withdrawn || !p.answers(ctx): // a live peer may only have lost the directory
		p.forget()
		*loaded = nil
	}
	return xfer.Errorf(xfer.ErrUnknownPeer, "the directory has nothing under that name and label")
}

func (p *peer) answers(ctx context.Context) bool {
	s, err := p.connect(ctx)
	if err == nil {
		s.users.Leave()
	}
	return err == nil || ctx.Err() != nil
}

func (l *listing) record(name, label string, stop context.CancelFunc) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.follows == nil {
		l.follows = map[string]map[string]context.CancelFunc{}
	}
	if l.follows[name] == nil {
		l.follows[name] = map[string]context.CancelFunc{}
	} else if earlier := l.follows[name][label]; earlier != nil {
		earlier()
	}
	l.follows[name][label] = stop
}

func (l *listing) unfollow(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, stop := range l.follows[name] {
		stop()
	}
	delete(l.follows, name)
}
