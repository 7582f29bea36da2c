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
	// Watch calls f with each version of an entry, and again and again while there
	// is none. It returns when ctx ends.
	Watch(ctx context.Context, name, label string, f func(Entry))
}

// Entry is what a Directory has under a name and a label. All is zero if it has nothing.
type Entry struct {
	Blob      []byte
	Withdrawn bool
	// Err wraps xfer.ErrTimeout if the service is out of reach.
	Err error
}
