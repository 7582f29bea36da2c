package etcd_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/metadata/etcd"
)

const (
	bytesIn  = "etcd_network_client_grpc_received_bytes_total"
	bytesOut = "etcd_network_client_grpc_sent_bytes_total"
	reads    = "etcd_mvcc_range_total"
	watches  = "etcd_debugging_mvcc_watcher_total"
)

// watch starts a Watch of "a", and returns a function that waits for it to deliver a blob.
func watch(t *testing.T, d *etcd.Directory) (await func(blob []byte)) {
	var latest atomic.Pointer[[]byte]
	latest.Store(new([]byte))
	go d.Watch(t.Context(), "a", "", func(e metadata.Entry) { latest.Store(&e.Blob) })
	return func(blob []byte) {
		t.Helper()
		eventually(t, "the blob", func() bool { return bytes.Equal(*latest.Load(), blob) })
	}
}

func TestAChangeCostsItsOwnSize(t *testing.T) {
	t.Parallel()
	s, m, random := newServer(t).start(), etcd.Regions(100_000, ""), rand.New(rand.NewPCG(1, 2))
	d, await := etcd.New(s.client(), ""), watch(t, etcd.New(s.client(), ""))
	publish := func() {
		blob := metadata.Encode(m)
		require.NoError(t, d.Publish(t.Context(), &m.Card, "", blob))
		await(blob)
	}
	publish()
	const changes = 20
	in, out := s.metric(bytesIn), s.metric(bytesOut)
	for range changes / 2 {
		etcd.Register(m, "")
		publish()
		etcd.Deregister(m, random.IntN(len(m.Regions)))
		publish()
	}
	in, out = (s.metric(bytesIn)-in)/changes, (s.metric(bytesOut)-out)/changes
	t.Logf("for each change etcd receives %d bytes and sends %d", in, out)
	assert.Less(t, in, 1500)
	assert.Less(t, out, 1500)
	watch(t, etcd.New(s.client(), ""))(metadata.Encode(m)) // a newcomer replays the whole log
}

func TestFastChurnLeavesFewKeys(t *testing.T) {
	t.Parallel()
	s, m := newServer(t).start(), etcd.Regions(500, "")
	client := s.client()
	d, await := etcd.New(client, ""), watch(t, etcd.New(s.client(), ""))
	const changes = 500
	for i := range changes {
		etcd.Deregister(m, i)
		etcd.Register(m, "")
		require.NoError(t, d.Publish(t.Context(), &m.Card, "", metadata.Encode(m)))
	}
	await(metadata.Encode(m))
	assert.Less(t, must(client.Get(t.Context(), "/ferry/", clientv3.WithPrefix(), clientv3.WithCountOnly())).Count, int64(64))

	// A log that is taken from under its publisher is written again, not added to.
	must(client.Delete(t.Context(), "/ferry/a/entry/", clientv3.WithRange("/ferry/a/f")))
	must(client.Delete(t.Context(), "/ferry/a/part/", clientv3.WithPrefix()))
	etcd.Register(m, "")
	_ = d.Publish(t.Context(), &m.Card, "", metadata.Encode(m)) // it may fail, and then tries on
	await(metadata.Encode(m))
}

// It counts goroutines, so it runs alone.
func TestPeersThatHaveGoneCostNothing(t *testing.T) {
	s := newServer(t).start()
	d, follower := etcd.New(s.client(), ""), s.join("follower")
	follow := func(name string) (*metadata.Card, error) {
		m := &metadata.Metadata{Card: metadata.Card{Name: name}}
		copy(m.Card.Incarnation[:], name)
		require.NoError(t, d.Publish(t.Context(), &m.Card, "", metadata.Encode(m)))
		return &m.Card, follower.FetchRemoteMD(t.Context(), name, "", "")
	}
	const live = 20
	for i := range live {
		must(follow(fmt.Sprint("live", i)))
	}
	eventually(t, "the watches", func() bool { return s.metric(watches) == live+1 })
	goroutines := runtime.NumGoroutine()
	for i := range 1000 {
		card := must(follow(fmt.Sprint("gone", i)))
		require.NoError(t, d.Publish(t.Context(), card, "", nil))
		d.Release(t.Context(), card)
	}
	eventually(t, "the goroutines and watches to end", func() bool {
		return runtime.NumGoroutine() < goroutines+10 && s.metric(watches) == live+1
	})
	follower.awaitLoss("gone999")
	time.Sleep(time.Second)
	before := s.metric(reads)
	time.Sleep(6 * time.Second)
	assert.Less(t, s.metric(reads)-before, live/2, "neither the live nor the gone are polled")

	restarted := join(t, "gone0", d)
	restarted.offer("back")
	restarted.publish()
	follower.read("gone0", "back")
}

func TestAfterPublish(t *testing.T) {
	t.Parallel()
	s := newServer(t).start()
	d := etcd.New(s.client(), "")
	expect := func(name string) (await func()) {
		ctx, called := context.WithCancel(t.Context())
		t.Cleanup(d.AfterPublish(name, "a/label", called))
		return func() { eventually(t, name, func() bool { return ctx.Err() != nil }) }
	}
	publish := func(name string) {
		require.NoError(t, etcd.New(s.client(), "").Publish(t.Context(), &metadata.Card{Name: name}, "a/label", []byte("blob")))
	}
	defer d.AfterPublish("never", "", func() { t.Error("called for an entry that is not there") })()
	d.AfterPublish("later", "a/label", func() { t.Error("called after stop") })()

	await := expect("later")
	publish("later")
	await()
	expect("later")() // it is there already

	// An etcd that has lost its data starts again from revisions that the watch has passed.
	for client, i := s.client(), 0; i < 200; i++ {
		must(client.Put(t.Context(), "/ferry//filler", ""))
	}
	await = expect("after the loss")
	s.kill()
	require.NoError(t, os.RemoveAll(s.dir+"/data"))
	s.start()
	publish("after the loss")
	await()
}

// Every release must open what an earlier one wrote. Never change these keys.
func TestVersion2EntryOpens(t *testing.T) {
	t.Parallel()
	client := newServer(t).start().client()
	for key, value := range map[string]string{
		"/ferry/a/part//L/000000": "\x0bhello",
		"/ferry/a/part//L/000001": " there\x00\x00",
		"/ferry/a/part//L/000002": "\x00\x06\x00\x05world\x00\x00",
		"/ferry/a/entry/":         `{"version":2,"sha256":"b94d27b9934d3e08a52e52d7da7dabfac484efe37a5380ee9088f7ace2efcde9","log":"L","parts":3}`,
	} {
		must(client.Put(t.Context(), key, value))
	}
	watch(t, etcd.New(client, ""))([]byte("hello world"))
}
