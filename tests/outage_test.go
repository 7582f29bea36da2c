package tests

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// nextNotif is the next message, whatever peers have gone down before it.
var nextNotif = cluster.Define("next notification", func(h *cluster.Host, _ none) (msg string, err error) {
	err = cluster.Within(cluster.Patience/4, func(ctx context.Context) error {
		for {
			if note, err := h.WaitNotif(ctx); !errors.Is(err, xfer.ErrPeerDown) {
				msg = string(note.Msg)
				return err
			}
		}
	})
	return msg, err
})

// converse has a client read from a server with a notification, a few times. The server may answer each.
func converse(local, remote *cluster.Buffer, topic string, answer bool) {
	client, server := local.Node, remote.Node
	client.T.Helper()
	for i := range 3 {
		msg := fmt.Sprint(topic, i)
		cluster.Wait.On(client, cluster.Post.On(client, cluster.PostArgs{Op: xfer.Read, Local: local.List, Remote: remote.List, Peer: server.Name, Notif: msg}))
		cluster.RequireMoved(xfer.Read, local, remote, cluster.Whole(local))
		require.Equal(client.T, msg, nextNotif.On(server, none{}))
		if answer {
			cluster.Notify.On(server, xfer.Notif{From: client.Name, Msg: []byte(msg)})
			require.Equal(client.T, msg, nextNotif.On(client, none{}))
		}
	}
	settle() // for the confirmations
}

// requireHealed checks that reads and notifications work again, on a link that then stays up.
func requireHealed(local, remote *cluster.Buffer) {
	client, server := local.Node, remote.Node
	client.T.Helper()
	cluster.Eventually(client.T, "a read to work again", func() bool {
		req, err := cluster.Post.Try(client, cluster.PostArgs{Op: xfer.Read, Local: local.List, Remote: remote.List, Peer: server.Name})
		return err == nil && cluster.Wait.Err(client, req) == nil
	})
	settle()
	getEvents.On(client, none{})
	converse(local, remote, "after", true)
	assert.Empty(client.T, getEvents.On(client, none{}))
}

// Only the client loads metadata, so the server knows it by its link alone.
func TestPausedClientRejoins(t *testing.T) {
	eachRoute(t, []cluster.Route{hostRoute, tcpRoute}, func(t *testing.T, r cluster.Route) {
		config := r.Config()
		config.Timeout = brief
		server, client := cluster.NewNode(t, "server", cluster.Setup{Config: config}), cluster.NewNode(t, "client", cluster.Setup{Config: config, Child: true})
		local, remote := cluster.Registered(client, cluster.AllocArgs{Size: 4 * kib}), cluster.Registered(server, cluster.AllocArgs{Size: 4 * kib})
		cluster.LoadMD.On(client, cluster.GetMD.On(server, none{}))
		converse(local, remote, "before", true)
		client.Stop()
		time.Sleep(4 * brief)
		client.Resume()
		requireHealed(local, remote)
	})
}

func TestPartitionedClientRejoins(t *testing.T) {
	for name, invalidate := range map[string]bool{"with answers": false, "invalidated meanwhile": true} {
		t.Run(name, func(t *testing.T) {
			p, x := newProxiedPair(t, brief)
			local, remote := p.Buffers(mib)
			converse(local, remote, "before", !invalidate)
			x.hold(everything)
			time.Sleep(brief)
			if invalidate {
				require.NoError(t, p.InvalidateRemoteMD("target"))
			}
			time.Sleep(3 * brief)
			x.hold(nil)
			p.Refresh()
			requireHealed(local, remote)
		})
	}
}

var connectBriefly = cluster.Command("connect briefly", func(h *cluster.Host, peer string) error {
	return cluster.Within(brief, func(ctx context.Context) error { return h.MakeConnection(ctx, peer) })
})

// Both hosts have Docker's address and one port, so the initiator finds itself at one of the target's addresses.
func TestOutageIsNotTakenForARestart(t *testing.T) {
	hosts := twoHosts(t)
	us, target := hosts[0], hosts[1]
	for _, n := range hosts {
		ip.On(n, "link add docker0 up type veth peer name docker1\nlink set docker1 up\naddr add 172.17.0.1/16 dev docker0")
	}
	local, remote := startWithBuffers(hosts, agent.Config{Backends: []string{"tcp"}, Listen: ":7000"}, cluster.AllocArgs{Size: 4 * kib})
	require.Contains(t, cluster.Addrs.On(target, none{}), "172.17.0.1:7000")
	cluster.LoadMD.On(us, cluster.GetMD.On(target, none{}))

	ip.On(us, "link set eth0 down")
	cluster.Notify.On(us, xfer.Notif{From: "target", Msg: []byte("kept")})
	err := connectBriefly.Err(us, "target")
	require.Error(t, err)
	require.NotErrorIs(t, err, xfer.ErrStale)

	ip.On(us, "link set eth0 up")
	assert.Equal(t, "kept", nextNotif.On(target, none{}))
	requireHealed(local, remote)
}

func TestNewerMetadataBringsNewAddresses(t *testing.T) {
	hosts := twoHosts(t)
	us, target := hosts[0], hosts[1]
	local, remote := startWithBuffers(hosts, agent.Config{Backends: []string{"tcp"}, Timeout: brief}, cluster.AllocArgs{Size: 4 * kib})
	moveFrom(xfer.Write, local, remote, cluster.Whole(local))
	_, port, _ := net.SplitHostPort(cluster.Addrs.On(target, none{})[0])

	ip.On(target, "addr del 10.9.0.2/24 dev eth0\naddr add 10.9.0.3/24 dev eth0")
	blob := cluster.GetMD.On(target, none{})
	require.Contains(t, must(metadata.Decode(blob)).Addrs, "10.9.0.3:"+port)
	assert.Contains(t, cluster.Addrs.On(target, none{}), "10.9.0.3:"+port)
	cluster.RequireTyped(t, cluster.WaitNotifs.Err(us, 1), xfer.ErrPeerDown)
	cluster.LoadMD.On(us, blob)
	requireHealed(local, remote)
}

// shrinkSendBuffers keeps the kernel from taking whole chunks at once. The setting belongs to the node's network namespace.
var shrinkSendBuffers = cluster.Command("shrink send buffers", func(*cluster.Host, none) error {
	return os.WriteFile("/proc/sys/net/ipv4/tcp_wmem", []byte("4096 32768 32768"), 0o600)
})

// The lanes share a link so slow that no chunk ends within the timeout, though bytes never stop moving.
func TestSlowLinkIsNotTakenForDead(t *testing.T) {
	for _, op := range cluster.BothOps {
		t.Run(op.String(), func(t *testing.T) {
			hosts := twoHosts(t, "GOMAXPROCS=16") // as many lanes as a server has
			// A writer waits for answers. The owner of a read has to be made to wait for its sends.
			if op == xfer.Read {
				testenv.Need(t, "a writable /proc/sys", shrinkSendBuffers.Err(hosts[1], none{}))
			}
			local, remote := startWithBuffers(hosts, agent.Config{Backends: []string{"tcp"}, Timeout: 2 * brief}, cluster.AllocArgs{Size: 4 * mib})
			moveFrom(op, local, remote, cluster.Whole(local))
			for _, n := range hosts {
				testenv.Need(t, "tc and its tbf", tc.Err(n, "qdisc add dev eth0 root tbf rate 4mbit burst 16k latency 200ms"))
				getEvents.On(n, none{})
			}
			moveFrom(op, local, remote, cluster.Whole(local))
			for _, n := range hosts {
				assert.Empty(t, getEvents.On(n, none{}), "the link stayed up")
			}
		})
	}
}
