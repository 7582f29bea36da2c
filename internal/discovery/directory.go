// Package discovery carries metadata between agents: directly, or through a directory.
package discovery

import (
	"cmp"
	"container/list"
	"context"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Agent is the agent whose metadata is sent, and that loads its peers'.
type Agent interface {
	// Encode returns the metadata for scope, or the full metadata if that is nil.
	Encode(scope *memreg.List) ([]byte, error)
	// Version is cheap, and rises when the full metadata changes, the host's addresses included.
	Version() uint64
	// Changed has one slot, which is filled when the registrations change, but not when the addresses do.
	Changed() <-chan struct{}
	// Load loads the metadata of the peer named want.
	Load(blob []byte, want string) (Run, error)
}

// Run is one incarnation of a peer.
type Run interface {
	// Answers dials the peer. It reports true if the peer is alive, or ctx has ended.
	Answers(ctx context.Context) bool
	// Forget drops the peer's metadata.
	Forget()
}

// Directory keeps an agent's metadata up to date in a metadata.Directory, and loads
// that of the peers that it follows there. Its methods are safe from any goroutine,
// but not from within a method of Agent or Run, since they wait for those.
//
// It has two locks. publishing is held across calls to Agent.Encode, Agent.Version and
// the service's Publish. mu may be taken after it, and is held across no call to Agent or Run.
type Directory struct {
	service metadata.Directory
	card    *metadata.Card
	timeout time.Duration
	agent   Agent

	ctx        context.Context // ends at Stop
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// publishing is a lock whose wait a context can end. It keeps older metadata
	// from overtaking newer, and guards this group.
	publishing   chan struct{}
	labels       map[string]bool // that Unpublish must withdraw; "" is the full metadata
	keepCurrent  bool            // the full metadata is published, and follows the agent's changes
	version      uint64          // the agent's, when the full metadata was last published
	republishing bool            // the goroutine has been started

	// mu guards this group and the followers. Goroutines are started, and ctx is
	// ended, only under it, so that none starts after Stop.
	mu        sync.Mutex
	followers map[string][]*follower // by name, one for each label
	gone      list.List              // the followers whose peers have gone, longest first
}

// NewDirectory starts nothing. timeout bounds each update that is published in the
// background. If service is nil, only Unfollow, Stop and Release may be called, and they do nothing.
func NewDirectory(service metadata.Directory, card *metadata.Card, timeout time.Duration, agent Agent) *Directory {
	d := &Directory{
		service: service, card: card, timeout: timeout, agent: agent,
		publishing: make(chan struct{}, 1), labels: map[string]bool{}, followers: map[string][]*follower{},
	}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	return d
}

// Publish stores the metadata for scope under label. Under the empty label goes the
// full metadata, which then follows the agent's changes until Unpublish.
func (d *Directory) Publish(ctx context.Context, scope *memreg.List, label string) error {
	return d.whilePublishing(ctx, func() error {
		if err := d.publish(ctx, scope, label); err != nil {
			return err
		}
		d.labels[label] = true
		if label != "" {
			return nil
		}
		d.keepCurrent = true
		d.mu.Lock()
		defer d.mu.Unlock()
		if !d.republishing && d.ctx.Err() == nil {
			d.republishing = true
			d.goroutines.Go(d.republish)
		}
		return nil
	})
}

func (d *Directory) whilePublishing(ctx context.Context, f func() error) error {
	select {
	case d.publishing <- struct{}{}:
		defer func() { <-d.publishing }()
		return f()
	case <-ctx.Done():
		return xfer.Errorf(context.Cause(ctx), "%w", errNoAnswer)
	}
}

var errNoAnswer = xfer.Errorf(xfer.ErrTimeout, "the directory does not answer")

// publish needs the publishing lock.
func (d *Directory) publish(ctx context.Context, scope *memreg.List, label string) error {
	version := d.agent.Version() // first, so that a change during Encode is published again
	blob, err := d.agent.Encode(scope)
	if err == nil {
		err = d.service.Publish(ctx, d.card, label, blob)
	}
	if err == nil && label == "" {
		d.version = version
	}
	return err
}

// republish follows the agent's changes, resting so that a burst of them costs the directory little.
func (d *Directory) republish() {
	tick := time.NewTicker(time.Second) // for changes of address, and to try again after a failure
	defer tick.Stop()
	for {
		select {
		case <-d.agent.Changed():
		case <-tick.C:
		case <-d.ctx.Done():
			return
		}
		began := time.Now()
		ctx, cancel := context.WithTimeout(d.ctx, d.timeout)
		_ = d.whilePublishing(ctx, func() error { // the service reports a lasting failure
			if !d.keepCurrent || d.agent.Version() == d.version {
				return nil
			}
			return d.publish(ctx, nil, "")
		})
		cancel()
		select {
		case <-time.After(min(20*time.Millisecond+4*time.Since(began), time.Second)):
		case <-d.ctx.Done():
			return
		}
	}
}

// Unpublish withdraws all that has been published. After a failure it can be called again.
func (d *Directory) Unpublish(ctx context.Context) error {
	return d.whilePublishing(ctx, func() (first error) {
		d.keepCurrent = false
		for label := range d.labels {
			err := d.service.Publish(ctx, d.card, label, nil)
			if err == nil {
				delete(d.labels, label)
			}
			first = cmp.Or(first, err)
		}
		return first
	})
}

// Stop ends all following and republishing, and waits for their goroutines. What is published stays.
func (d *Directory) Stop() {
	d.mu.Lock()
	d.cancel()
	for name := range d.followers {
		d.dropAll(name)
	}
	d.mu.Unlock()
	d.goroutines.Wait()
}

// Release removes the agent's entries and frees its name. Call it after Stop.
func (d *Directory) Release(ctx context.Context) {
	if d.service != nil {
		d.service.Release(ctx, d.card)
	}
}
