package metadata

import "context"

// Directory is a service in which agents publish their metadata. Package etcd
// has one. Several agents may share it. Its errors wrap package xfer's sentinels.
type Directory interface {
	// Publish claims the card's name, and keeps blob under it and label for as long
	// as this process lives. It fails if another live agent has the name. A nil blob
	// withdraws the entry.
	Publish(ctx context.Context, card *Card, label string, blob []byte) error
	// Release removes the agent's entries and frees its name.
	Release(ctx context.Context, card *Card)
	// Watch calls f with the entry as it is, even if there is none, and then whenever
	// it changes. It may skip to the latest version, or repeat one. It returns when ctx ends.
	Watch(ctx context.Context, name, label string, f func(Entry))
}

// Notifier is an optional part of a Directory. With it, an agent waits for the
// return of peers that have gone without keeping a Watch for each.
type Notifier interface {
	// AfterPublish calls f once, when the entry has a blob, which it may have
	// already. A needless call is harmless. f does not block, and may take a lock that
	// is held around AfterPublish and stop: neither may call f or wait for it.
	// The caller calls stop once, whether or not f has run.
	AfterPublish(name, label string, f func()) (stop func())
}

// Entry is what a Directory has under a name and a label. All is zero if it has nothing.
type Entry struct {
	Blob      []byte // must not be changed
	Withdrawn bool
	// Err wraps xfer.ErrTimeout if the service is out of reach.
	Err error
}
