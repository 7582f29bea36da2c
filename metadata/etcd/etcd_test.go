package etcd_test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/group"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/metadata/etcd"
	"github.com/ferryxfer/ferry/xfer"
)

type member struct {
	*agent.Agent
	t         *testing.T
	directory *etcd.Directory
}

func join(t *testing.T, name string, d *etcd.Directory) member {
	a := must(agent.New(name, agent.Config{Listen: "127.0.0.1:0", Directory: d, Timeout: 30 * time.Second}))
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return member{a, t, d}
}

func (s *server) join(name string) member { return join(s.t, name, etcd.New(s.client(), "")) }

// offer registers text under a label of the same text.
func (m member) offer(text string) memreg.List {
	return must(m.RegisterBytes([]byte(text), agent.WithLabel(text)))
}

func (m member) publish() member {
	require.NoError(m.t, m.SendLocalMD(m.t.Context(), ""))
	return m
}

// read waits for the peer's offer to be known, and reads it.
func (m member) read(peer, text string) {
	m.t.Helper()
	var remote memreg.List
	eventually(m.t, text, func() bool {
		remote, _ = m.RemoteList(peer, text) // it is empty on an error
		return len(remote.Descs) > 0
	})
	got := make([]byte, len(text))
	req := must(m.CreateXferReq(xfer.Read, must(m.RegisterBytes(got)), remote, peer))
	require.NoError(m.t, m.PostXferReq(req))
	require.NoError(m.t, req.Wait(m.t.Context()))
	require.Equal(m.t, text, string(got))
}

func (m member) awaitLoss(peer string) {
	m.t.Helper()
	eventually(m.t, "the loss of "+peer, func() bool {
		_, err := m.RemoteRegions(peer)
		return err != nil
	})
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func TestChangesRestartsAndDeathsReachPeers(t *testing.T) {
	t.Parallel()
	s := newServer(t).start()
	const name = "pre/fill entry/"
	decode := s.join("decode")
	fetched := make(chan error)
	go func() { fetched <- decode.FetchRemoteMD(t.Context(), name, "", "") }()
	prefill := s.join(name)
	prefill.offer("first")
	prefill.publish()
	require.NoError(t, <-fetched)
	decode.read(name, "first")

	prefill.offer("second")
	decode.read(name, "second")
	require.NoError(t, prefill.InvalidateLocalMD(t.Context(), ""))
	decode.awaitLoss(name)
	prefill.publish()
	decode.read(name, "second")

	// A crash leaves the lease to run out, and the successor waits for that.
	require.NoError(t, prefill.directory.Close())
	require.NoError(t, prefill.Close())
	successor := s.join(name).publish()
	successor.offer("third")
	decode.read(name, "third")

	require.NoError(t, successor.Close())
	decode.awaitLoss(name)
	assert.Empty(t, must(s.client().Get(t.Context(), "/ferry/", clientv3.WithPrefix())).Kvs)
}

func TestTwoLiveAgentsWithOneName(t *testing.T) {
	t.Parallel()
	s := newServer(t).start()
	first, reader := s.join("twin").publish(), s.join("reader")
	first.offer("first")
	second := s.join("twin")
	err := second.SendLocalMD(t.Context(), "")
	require.ErrorIs(t, err, xfer.ErrInvalid)
	require.ErrorContains(t, err, `another live agent has published the name "twin"`)
	require.NoError(t, second.Close())
	require.NoError(t, reader.FetchRemoteMD(t.Context(), "twin", "", ""))
	reader.read("twin", "first")
}

func TestLosingEtcdDisturbsNothing(t *testing.T) {
	t.Parallel()
	s := newServer(t).start()
	prefill, decode := s.join("prefill").publish(), s.join("decode")
	prefill.offer("before")
	require.NoError(t, decode.FetchRemoteMD(t.Context(), "prefill", "", ""))
	decode.read("prefill", "before")
	for _, wipe := range []bool{false, true} {
		s.kill()
		during := fmt.Sprint("during ", wipe)
		prefill.offer(during)
		decode.read("prefill", "before")
		if wipe {
			require.NoError(t, os.RemoveAll(s.dir+"/data"))
		}
		s.start()
		decode.read("prefill", during)
	}
	assert.Equal(t, []xfer.Event{{Peer: "prefill", Kind: xfer.PeerUp}}, decode.GetEvents())

	// Its entry goes if only the publisher is cut off, but the peer still answers.
	require.NoError(t, prefill.directory.Close())
	client := s.client()
	eventually(t, "the lease", func() bool { return must(client.Get(t.Context(), "/ferry/", clientv3.WithPrefix())).Count == 0 })
	time.Sleep(200 * time.Millisecond)
	require.NoError(t, decode.CheckRemoteMD("prefill", memreg.List{}))
}

func TestCompactedWatch(t *testing.T) {
	t.Parallel()
	s := newServer(t).start()
	client := s.client()
	d, card := etcd.New(client, "/p/"), &metadata.Card{Name: "a"}
	require.NoError(t, d.Publish(t.Context(), card, "", []byte("1")))
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	var seen []string
	d.Watch(ctx, "a", "", func(e metadata.Entry) {
		if seen = append(seen, string(e.Blob)); len(seen) > 1 {
			stop()
			return
		}
		// The watch is about to start from a revision that is gone.
		require.NoError(t, d.Publish(ctx, card, "", []byte("2")))
		must(client.Compact(ctx, must(client.Put(ctx, "x", "")).Header.Revision, clientv3.WithCompactPhysical()))
	})
	assert.Equal(t, []string{"1", "2"}, seen)
}

func TestMetadataOverTheRequestLimit(t *testing.T) {
	t.Parallel()
	s := newServer(t).start()
	prefill, decode := s.join("prefill"), s.join("decode")
	for range 5000 {
		prefill.offer(strings.Repeat("x", 1000))
	}
	part := prefill.offer("last")
	require.NoError(t, prefill.SendLocalPartialMD(t.Context(), part, "", "a/part"))
	require.NoError(t, decode.FetchRemoteMD(t.Context(), "prefill", "", "a/part"))
	assert.Len(t, must(decode.RemoteRegions("prefill")), 1)

	prefill.publish()
	require.NoError(t, decode.FetchRemoteMD(t.Context(), "prefill", "", ""))
	assert.Len(t, must(decode.RemoteRegions("prefill")), 5001)
	prefill.offer("more")
	decode.read("prefill", "more")
	assert.Less(t, must(s.client().Get(t.Context(), "/ferry/", clientv3.WithPrefix(), clientv3.WithCountOnly())).Count, int64(30), "old parts go")
}

// Every release must open what an earlier one wrote. Never change these keys.
func TestVersion1EntryOpens(t *testing.T) {
	t.Parallel()
	s := newServer(t).start()
	client, blob := s.client(), must(os.ReadFile("../testdata/v1.blob"))
	sum := fmt.Sprintf("%x", sha256.Sum256(blob))
	must(client.Put(t.Context(), "/ferry/d%C3%A9code-0/part//"+sum+"/000000", string(blob[:9])))
	must(client.Put(t.Context(), "/ferry/d%C3%A9code-0/part//"+sum+"/000001", string(blob[9:])))
	must(client.Put(t.Context(), "/ferry/d%C3%A9code-0/entry/", `{"version":1,"sha256":"`+sum+`"}`))
	reader := s.join("reader")
	require.NoError(t, reader.FetchRemoteMD(t.Context(), "décode-0", "", ""))
	assert.Len(t, must(reader.RemoteRegions("décode-0")), 2)

	must(client.Put(t.Context(), "/ferry/next/entry/", `{"version":3}`))
	require.ErrorContains(t, reader.FetchRemoteMD(t.Context(), "next", "", ""), "a later release")
}

func TestErrorsComeWithinTheDeadline(t *testing.T) {
	t.Parallel()
	s := newServer(t)
	early := s.join("early")
	for _, err := range []error{early.SendLocalMD(within(t, time.Second), ""), early.FetchRemoteMD(within(t, 3*time.Second), "a", "", "")} {
		require.ErrorIs(t, err, xfer.ErrTimeout)
		require.ErrorContains(t, err, s.url+"] does not answer")
	}
	err := s.start().join("late").FetchRemoteMD(within(t, 2*time.Second), "nobody", "", "")
	require.ErrorIs(t, err, xfer.ErrUnknownPeer)
	require.ErrorContains(t, err, `"nobody"`)
}

func TestTLSAndPasswordsFromTheEnvironment(t *testing.T) {
	s := newServer(t)
	t.Setenv("FERRY_ETCD_CACERT", s.useTLS())
	client := s.start().client()
	must(client.UserAdd(t.Context(), "root", "sesame"))
	must(client.UserGrantRole(t.Context(), "root", "root"))
	must(client.AuthEnable(t.Context()))
	t.Setenv("FERRY_ETCD_ENDPOINTS", s.url)
	connect := func(user, password string) (*etcd.Directory, error) {
		t.Setenv("FERRY_ETCD_USER", user)
		t.Setenv("FERRY_ETCD_PASSWORD", password)
		d, err := etcd.FromEnv()
		if err == nil {
			t.Cleanup(func() { _ = d.Close() })
		}
		return d, err
	}

	_, err := connect("root", "wrong")
	require.ErrorContains(t, err, "authentication failed")
	require.ErrorContains(t, join(t, "stranger", must(connect("", ""))).FetchRemoteMD(t.Context(), "a", "", ""), "user name is empty")
	d := must(connect("root", "sesame"))
	a, b := join(t, "a", d), join(t, "b", d)
	a.offer("text")
	a.publish()
	require.NoError(t, b.FetchRemoteMD(t.Context(), "a", "", ""))
	b.read("a", "text")
}

func TestAGroupMeetsThroughEtcd(t *testing.T) {
	t.Parallel()
	d := etcd.New(newServer(t).start().client(), "")
	for range 2 { // the names are free again at once
		var members sync.WaitGroup
		for rank := range 3 {
			members.Go(func() {
				g := must(group.Join(t.Context(), group.Config{Rank: rank, Size: 3, Agent: agent.Config{Listen: "127.0.0.1:0", Directory: d}}))
				assert.NoError(t, errors.Join(g.Barrier(t.Context()), g.Close()))
			})
		}
		members.Wait()
	}
}
