package etcd

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Watch implements metadata.Directory. Events only say when to read again, so
// a watch that is compacted, or that outlives etcd's data, loses nothing.
func (d *Directory) Watch(ctx context.Context, name, label string, f func(metadata.Entry)) {
	key, known := d.key(name, "entry", label), ""
	for ctx.Err() == nil {
		brief, cancel := context.WithTimeout(ctx, 2*pause)
		found, err := d.client.Get(brief, key)
		cancel()
		entry, unchanged := metadata.Entry{Err: d.explain(err)}, false
		switch {
		case err != nil:
		case len(found.Kvs) == 0:
			known = ""
		case string(found.Kvs[0].Value) == known:
			unchanged = true
		default:
			if entry = d.read(ctx, name, label, found); entry.Err == nil {
				known = string(found.Kvs[0].Value)
			}
		}
		if !unchanged && ctx.Err() == nil {
			f(entry)
		}
		if entry.Err != nil {
			sleep(ctx, pause/4)
		} else {
			d.awaitChange(ctx, key, found.Header.Revision)
		}
	}
}

func (d *Directory) awaitChange(ctx context.Context, key string, revision int64) {
	ctx, cancel := context.WithTimeout(ctx, 5*pause)
	defer cancel()
	if event := <-d.client.Watch(ctx, key, clientv3.WithRev(revision+1)); len(event.Events) == 0 {
		sleep(ctx, pause/4)
	}
}

func (d *Directory) read(ctx context.Context, name, label string, found *clientv3.GetResponse) metadata.Entry {
	var m manifest
	if err := json.Unmarshal(found.Kvs[0].Value, &m); err != nil || m.Version != version {
		return metadata.Entry{Err: xfer.Errorf(xfer.ErrBadMetadata, "%s is damaged, or from a later release", found.Kvs[0].Key)}
	} else if m.Sum == "" {
		return metadata.Entry{Withdrawn: true}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	parts, err := d.client.Get(ctx, d.key(name, "part", label)+"/"+m.Sum+"/", clientv3.WithPrefix(),
		clientv3.WithRev(found.Header.Revision), clientv3.WithLimit(metadata.MaxSize/partSize))
	if errors.Is(err, rpctypes.ErrCompacted) {
		err = context.DeadlineExceeded // it is worth another try
	}
	if err != nil {
		return metadata.Entry{Err: d.explain(err)}
	}
	var blob []byte
	for _, part := range parts.Kvs {
		blob = append(blob, part.Value...)
	}
	if fmt.Sprintf("%x", sha256.Sum256(blob)) != m.Sum {
		return metadata.Entry{Err: xfer.Errorf(xfer.ErrBadMetadata, "the parts of %s are damaged", found.Kvs[0].Key)}
	}
	return metadata.Entry{Blob: blob}
}
