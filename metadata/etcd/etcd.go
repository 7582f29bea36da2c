// Package etcd lets agents find each other through etcd. Give its Directory to
// agent.Config. Whoever can read its keys can reach the agents' memory.
//
// Under the prefix, with names and labels escaped as in a URL's path, are:
//
//	NAME/owner/                the incarnation that has the name
//	NAME/entry/LABEL           a manifest, in JSON
//	NAME/part/LABEL/SUM/INDEX  the blob, in parts that fit etcd's requests
//
// All belong to the agent's lease.
package etcd

import (
	"cmp"
	"context"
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
	client *clientv3.Client
	prefix string

	mu     sync.Mutex
	claims map[[32]byte]*claim // by incarnation
}

var _ metadata.Directory = (*Directory)(nil)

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

// manifest is the value of an entry. One without a sum has been withdrawn.
type manifest struct {
	Version int    `json:"version"`
	Sum     string `json:"sha256,omitempty"`
}

const (
	version  = 1
	partSize = 256 << 10
	// pause is the time between tries, and between looks at what a watch could miss.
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
