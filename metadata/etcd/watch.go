package etcd

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Watch implements metadata.Directory. Events only say when to read again, so
// a watch that is compacted, or that outlives etcd's data, loses nothing.
func (d *Directory) Watch(ctx context.Context, name, label string, f func(metadata.Entry)) {
	defer d.useMonitor()()
	r := reader{Directory: d, name: name, label: label, deliver: f}
	for ctx.Err() == nil {
		if !r.watch(ctx) {
			sleep(ctx, pause/4)
		}
	}
}

// reader is the state of one call of Watch, and belongs to its goroutine.
type reader struct {
	*Directory
	name, label string
	deliver     func(metadata.Entry)

	known manifest // what blob was read from
	blob  []byte
}

// watch delivers the entry and its changes until the monitor doubts the watch.
// It returns false if a read or the watch fails first.
func (r *reader) watch(ctx context.Context) bool {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	key, doubt := r.key(r.name, "entry", r.label), r.monitor.doubts()
	revision, ok := r.refresh(ctx, key)
	if !ok {
		return false
	}
	events := r.startWatch(ctx, key, clientv3.WithRev(revision+1))
	for ok {
		select {
		case <-doubt:
			return true
		case batch, open := <-events:
			if !open || batch.Err() != nil {
				return false
			}
			if n := len(batch.Events); n > 0 && batch.Events[n-1].Kv.ModRevision > revision {
				revision, ok = r.refresh(ctx, key)
			}
		}
	}
	return false
}

// refresh reads the entry and delivers it, unless it has the blob that was delivered
// last. It returns the revision that it read, or false if the read is worth another try.
func (r *reader) refresh(ctx context.Context, key string) (revision int64, ok bool) {
	before := r.known.Sum
	found, err := r.get(ctx, key)
	entry := metadata.Entry{Err: r.explain(err)}
	if err == nil {
		entry, revision = r.read(ctx, found), found.Header.Revision
	}
	ok = entry.Err == nil || errors.Is(entry.Err, xfer.ErrBadMetadata)
	if ok && entry.Blob == nil {
		r.known, r.blob = manifest{}, nil
	}
	if ctx.Err() == nil && (entry.Blob == nil || r.known.Sum != before) {
		r.deliver(entry)
	}
	return revision, ok
}

// read fetches those parts of the entry that the reader lacks.
func (r *reader) read(ctx context.Context, found *clientv3.GetResponse) metadata.Entry {
	if len(found.Kvs) == 0 {
		return metadata.Entry{}
	}
	m, ok := parseManifest(found.Kvs[0].Value)
	switch {
	case !ok:
		return metadata.Entry{Err: xfer.Errorf(xfer.ErrBadMetadata, "%s is damaged, or from a later release", found.Kvs[0].Key)}
	case m.Sum == "":
		return metadata.Entry{Withdrawn: true}
	case m == r.known:
		return metadata.Entry{Blob: r.blob}
	}
	log, first, end, base := m.Log, 0, m.Parts, []byte(nil)
	if m.Version == 1 {
		log, end = m.Sum, metadata.MaxSize/partSize
	} else if m.Log == r.known.Log && m.Parts > r.known.Parts {
		first, base = r.known.Parts, r.blob
	}

	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	prefix := r.logPrefix(r.name, r.label, log)
	parts, err := r.client.Get(ctx, partKey(prefix, first), clientv3.WithRange(partKey(prefix, end)), clientv3.WithRev(found.Header.Revision))
	if errors.Is(err, rpctypes.ErrCompacted) || errors.Is(err, rpctypes.ErrFutureRev) {
		err = context.DeadlineExceeded // it is worth another try
	}
	if err != nil {
		return metadata.Entry{Err: r.explain(err)}
	}
	var data []byte
	for _, part := range parts.Kvs {
		data = append(data, part.Value...)
	}
	if m.Version != 1 {
		data, err = replay(base, data)
	}
	if err != nil || sumOf(data) != m.Sum {
		return metadata.Entry{Err: xfer.Errorf(xfer.ErrBadMetadata, "the parts of %s are damaged", found.Kvs[0].Key)}
	}
	r.known, r.blob = m, data
	return metadata.Entry{Blob: data}
}
