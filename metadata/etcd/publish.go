package etcd

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// ttl is how long the entries of a dead agent last, and so how long its successor waits for the name.
const ttl = 5 * time.Second

// claim is one agent's name and what it wants published. Once it has had the
// name, a goroutine puts everything back whenever the lease is lost.
type claim struct {
	*Directory
	name, incarnation string
	ctx               context.Context
	stop              context.CancelFunc
	renewing          atomic.Int64 // the latest lease

	lock    chan struct{} // guards the rest; a context can end the wait for it
	lease   clientv3.LeaseID
	kept    bool
	entries map[string][]byte
	stale   map[string]bool     // the labels that etcd may not have as they are
	logs    map[string]entryLog // what etcd is known to have under this lease, by label
}

// Publish implements metadata.Directory.
func (d *Directory) Publish(ctx context.Context, card *metadata.Card, label string, blob []byte) error {
	d.mu.Lock()
	c := d.claims[card.Incarnation]
	if c == nil {
		c = &claim{
			Directory: d, name: card.Name, incarnation: fmt.Sprintf("%x", card.Incarnation),
			lock: make(chan struct{}, 1), entries: map[string][]byte{}, stale: map[string]bool{}, logs: map[string]entryLog{},
		}
		c.ctx, c.stop = context.WithCancel(d.client.Ctx())
		d.claims[card.Incarnation] = c
	}
	d.mu.Unlock()

	return c.locked(ctx, func() error {
		c.entries[label], c.stale[label] = blob, true
		return c.sync(ctx)
	})
}

// Release implements metadata.Directory.
func (d *Directory) Release(ctx context.Context, card *metadata.Card) {
	d.mu.Lock()
	c := d.claims[card.Incarnation]
	delete(d.claims, card.Incarnation)
	d.mu.Unlock()
	if c != nil {
		c.stop()
		_ = c.locked(ctx, func() error { // otherwise the lease runs out
			_, err := d.client.Revoke(ctx, c.lease)
			return err
		})
	}
}

func (c *claim) locked(ctx context.Context, f func() error) error {
	select {
	case c.lock <- struct{}{}:
		defer func() { <-c.lock }()
		return f()
	case <-ctx.Done():
		return c.explain(ctx.Err())
	}
}

// sync brings etcd up to date.
func (c *claim) sync(ctx context.Context) error {
	if c.lease == clientv3.NoLease {
		if err := c.acquire(ctx); err != nil {
			return err
		}
		clear(c.logs)
		for label := range c.entries {
			c.stale[label] = true
		}
	}
	if !c.kept {
		c.kept = true
		go c.keep()
	}
	for label := range c.stale {
		if err := c.put(ctx, label); err != nil {
			return c.explain(err)
		}
		delete(c.stale, label)
	}
	return nil
}

func (c *claim) isOurs() clientv3.Cmp {
	return clientv3.Compare(clientv3.Value(c.key(c.name, "owner", "")), "=", c.incarnation)
}

// acquire takes the name. An owner that is dead loses it within ttl.
func (c *claim) acquire(ctx context.Context) error {
	key, seen := c.key(c.name, "owner", ""), false
	for start := time.Now(); ; seen = true {
		lease, err := c.client.Grant(ctx, int64(ttl/time.Second))
		var taken *clientv3.TxnResponse
		if err == nil {
			put := []clientv3.Op{clientv3.OpPut(key, c.incarnation, clientv3.WithLease(lease.ID))}
			taken, err = c.client.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(key), "=", 0)).Then(put...).
				Else(clientv3.OpTxn([]clientv3.Cmp{c.isOurs()}, put, nil)).Commit()
		}
		switch {
		case err != nil && !seen:
			return c.explain(err)
		case err == nil && (taken.Succeeded || taken.Responses[0].GetResponseTxn().Succeeded):
			c.lease = lease.ID
			c.renewing.Store(int64(lease.ID))
			return nil
		case time.Since(start) > ttl+2*pause || !sleep(ctx, pause/4):
			return xfer.Errorf(xfer.ErrInvalid, "another live agent has published the name %q", c.name)
		}
	}
}

// put brings one entry up to date. It writes the new parts, and then switches the entry to them in one step.
func (c *claim) put(ctx context.Context, label string) error {
	blob, before, leased := c.entries[label], c.logs[label], clientv3.WithLease(c.lease)
	// After a failure there is no telling what etcd has, so the next try starts a new log.
	delete(c.logs, label)
	after, delta := before.extend(blob)
	entry, arrival, prefix := c.key(c.name, "entry", label), c.arrivalKey(c.name, label), c.logPrefix(c.name, label, after.Log)

	var ops []clientv3.Op
	for part := range slices.Chunk(delta, partSize) {
		ops = append(ops, clientv3.OpPut(partKey(prefix, after.Parts), string(part), leased))
		after.Parts++
	}
	for ; len(ops) > 1; ops = ops[1:] { // the last part goes with the manifest
		if _, err := c.client.Do(ctx, ops[0]); err != nil {
			return err
		}
	}
	ops = append(ops, clientv3.OpPut(entry, after.encode(), leased))
	conditions := []clientv3.Cmp{c.isOurs()}
	if after.deltas > 1 {
		conditions = append(conditions, clientv3.Compare(clientv3.Value(entry), "=", before.encode()))
	} else {
		all := c.key(c.name, "part", label) + "/"
		ops = append(ops, clientv3.OpDelete(all, clientv3.WithRange(prefix)),
			clientv3.OpDelete(clientv3.GetPrefixRangeEnd(prefix), clientv3.WithRange(clientv3.GetPrefixRangeEnd(all))))
	}
	if blob == nil {
		ops = append(ops, clientv3.OpDelete(arrival))
	} else if before.blob == nil {
		ops = append(ops, clientv3.OpPut(arrival, "", leased))
	}

	done, err := c.client.Txn(ctx).If(conditions...).Then(ops...).Commit()
	if err != nil {
		return err
	}
	if !done.Succeeded {
		c.lease = clientv3.NoLease
		return errors.New("the agent's lease has run out, or its keys were changed")
	}
	c.logs[label] = after
	return nil
}

// keep renews the lease, and takes a new one if etcd has dropped it.
func (c *claim) keep() {
	for failing := false; sleep(c.ctx, pause); {
		ctx, cancel := context.WithTimeout(c.ctx, time.Minute)
		err := c.renew(ctx)
		cancel()
		if err != nil && !failing && c.ctx.Err() == nil {
			slog.Warn("ferry: cannot keep the metadata in etcd; trying on", "agent", c.name, "error", err)
		}
		failing = err != nil
	}
}

// renew waits for no lock, so that a long Publish cannot starve it.
func (c *claim) renew(ctx context.Context) error {
	lease := clientv3.LeaseID(c.renewing.Load())
	brief, cancel := context.WithTimeout(ctx, 2*pause)
	defer cancel()
	_, err := c.client.KeepAliveOnce(brief, lease)
	if err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return c.explain(err)
	}
	select {
	case c.lock <- struct{}{}:
		defer func() { <-c.lock }()
	default:
		return nil
	}
	if err != nil && c.lease == lease {
		c.lease = clientv3.NoLease
	}
	return c.sync(ctx)
}
