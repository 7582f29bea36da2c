// Package etcd lets agents find each other through etcd. Give its Directory to
// agent.Config. Whoever can read its keys can reach the agents' memory.
//
// Under the prefix, with names and labels escaped as in a URL's path, are:
//
//	NAME/owner/                the incarnation that has the name
//	NAME/entry/LABEL           a manifest, in JSON
//	NAME/part/LABEL/LOG/INDEX  the entry's log, in parts that fit etcd's requests
//	/NAME/LABEL                empty; written when the entry appears, not when it changes
//
// All belong to the agent's lease.
//
// A log is a series of deltas, each of which makes a blob from the one before. The
// first holds a whole blob. A change appends one delta, and followers read only
// that. A log that has grown to twice the size of its blob, or to 8,192 deltas, is
// replaced by a new one. The manifest names the log, counts its parts, and has the
// SHA-256 of the latest blob. In a version 1 entry, which is read but never written,
// LOG is that sum and the parts are the blob itself.
//
// A Directory has one etcd watch for each entry that is being watched, and one on
// the /NAME/LABEL keys for all the entries that are awaited. While nothing changes
// it makes one small read every five seconds, however many there are.
package etcd

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Directory implements metadata.Directory. The client must stay open until its agents have closed.
type Directory struct {
	client  *clientv3.Client
	prefix  string
	monitor monitor

	mu     sync.Mutex
	claims map[[32]byte]*claim // by incarnation
}

var (
	_ metadata.Directory = (*Directory)(nil)
	_ metadata.Notifier  = (*Directory)(nil)
)

// New keeps its keys under prefix, or under "/ferry" if that is empty.
func New(client *clientv3.Client, prefix string) *Directory {
	return &Directory{client: client, prefix: strings.TrimSuffix(cmp.Or(prefix, "/ferry"), "/"), claims: map[[32]byte]*claim{}}
}

// FromEnv connects as the FERRY_ETCD_ variables say: ENDPOINTS, separated by commas,
// and optionally PREFIX, USER, PASSWORD, CACERT, CERT and KEY. NIXL_ETCD_ENDPOINTS
// serves too. It returns nil if there are no endpoints. Close the directory after its agents.
func FromEnv() (*Directory, error) {
	env := func(name string) string { return os.Getenv("FERRY_ETCD_" + name) }
	endpoints := strings.Fields(strings.ReplaceAll(cmp.Or(env("ENDPOINTS"), os.Getenv("NIXL_ETCD_ENDPOINTS")), ",", " "))
	if len(endpoints) == 0 {
		return nil, nil
	}
	config, err := clientv3.NewClientConfig(&clientv3.ConfigSpec{
		Endpoints: endpoints, DialTimeout: 5 * time.Second, KeepAliveTime: 10 * time.Second, KeepAliveTimeout: 5 * time.Second,
		Secure: &clientv3.SecureConfig{Cacert: env("CACERT"), Cert: env("CERT"), Key: env("KEY"), InsecureTransport: true},
		Auth:   &clientv3.AuthConfig{Username: env("USER"), Password: env("PASSWORD")},
	}, zap.NewNop())
	if err != nil {
		return nil, xfer.Errorf(xfer.ErrInvalid, "the FERRY_ETCD_ variables: %w", err)
	}
	config.Logger = zap.NewNop()
	client, err := clientv3.New(*config)
	if err != nil {
		return nil, explain(endpoints, err)
	}
	return New(client, env("PREFIX")), nil
}

// Close closes the client.
func (d *Directory) Close() error { return d.client.Close() }

func explain(endpoints []string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled):
		return xfer.Errorf(xfer.ErrTimeout, "etcd at %v does not answer; check that it runs, and the endpoints and certificates", endpoints)
	}
	return xfer.Errorf(xfer.ErrNoRoute, "etcd at %v: %w", endpoints, err)
}

func (d *Directory) explain(err error) error { return explain(d.client.Endpoints(), err) }

func (d *Directory) key(name, kind, label string) string {
	return fmt.Sprintf("%s/%s/%s/%s", d.prefix, url.PathEscape(name), kind, url.PathEscape(label))
}

// arrivals is the prefix of the keys that announce entries. No agent's name is empty, so it has no other keys.
func (d *Directory) arrivals() string { return d.prefix + "//" }

func (d *Directory) arrivalKey(name, label string) string {
	return d.arrivals() + url.PathEscape(name) + "/" + url.PathEscape(label)
}

// logPrefix is what the keys of a log's parts start with.
func (d *Directory) logPrefix(name, label, log string) string {
	return d.key(name, "part", label) + "/" + log + "/"
}

func partKey(logPrefix string, index int) string { return fmt.Sprintf("%s%06d", logPrefix, index) }

// get is a read that gives up soon.
func (d *Directory) get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*pause)
	defer cancel()
	return d.client.Get(ctx, key, opts...)
}

// startWatch starts an etcd watch that lasts until ctx ends. It returns a closed channel if that is first.
//
// The client leaves a watch on the server if it is canceled before the server has
// confirmed it, so the cancellation waits a while for that, in the background.
func (d *Directory) startWatch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	watching, cancel := context.WithCancel(clientv3.WithRequireLeader(context.WithoutCancel(ctx)))
	started, confirmed := make(chan clientv3.WatchChan, 1), make(chan struct{})
	go func() {
		started <- d.client.Watch(watching, key, opts...)
		close(confirmed)
	}()
	context.AfterFunc(ctx, func() {
		defer cancel()
		select {
		case <-confirmed:
		case <-time.After(5 * pause):
		}
	})
	select {
	case events := <-started:
		return events
	case <-ctx.Done():
		none := make(chan clientv3.WatchResponse)
		close(none)
		return none
	}
}

// manifest is the value of an entry. One without a sum has been withdrawn.
type manifest struct {
	Version int    `json:"version"`
	Sum     string `json:"sha256,omitempty"`
	Log     string `json:"log,omitempty"`
	Parts   int    `json:"parts,omitempty"`
}

func (m manifest) encode() string {
	value, _ := json.Marshal(m) // it has only plain fields
	return string(value)
}

func parseManifest(value []byte) (m manifest, ok bool) {
	ok = json.Unmarshal(value, &m) == nil && (m.Version == 1 || m.Version == version && (m.Sum == "" || m.Log != "" && m.Parts > 0))
	return m, ok
}

func sumOf(blob []byte) string { return fmt.Sprintf("%x", sha256.Sum256(blob)) }

const (
	version  = 2
	partSize = 256 << 10
	// pause is the time between tries.
	pause = time.Second
)

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
