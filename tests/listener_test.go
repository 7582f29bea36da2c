package tests

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

func TestJunkOnTheListener(t *testing.T) {
	p := cluster.NewPair(t, cluster.Route{Backend: "tcp"})
	local, remote := p.Buffers(mib)
	md := must(metadata.Decode(cluster.GetMD.On(p.Target, none{})))
	before := measure.On(p.Target, none{})

	var conns []io.Closer
	for i := range 600 {
		c := must(net.Dial("tcp", md.Addrs[0]))
		must(io.WriteString(c, []string{"", "GET / HTTP/1.1\r\n\r\n", "\x16\x03\x01\x3f\xff\x01\xff", "\xff\xff\xff\xff\xff\xff"}[i%4]))
		conns = append(conns, c)
	}
	// These hold the metadata. They claim long messages, send half, and never read.
	for _, claim := range []string{"\xff\xff\xff\xff", "\x00\x00\x01\x00half", "\x05\x00\x00\x00\xdd\x7f\xff\xff\xff"} {
		c := must(must(link.NewIdentity("junk")).Dial(cluster.Deadline(t), "tcp", md.Addrs[0], &link.Target{ID: md.Card.Incarnation, Token: md.Token}))
		_, w := c.Layer(c.Conn, c.Conn)
		must(io.WriteString(w, claim))
		conns = append(conns, c.Conn)
	}
	p.Move(xfer.Write, local, remote, cluster.Whole(local))
	assert.Less(t, measure.On(p.Target, none{}).Heap, before.Heap+32*mib)

	cluster.CloseAll(conns...)
	cluster.Eventually(t, "the junk to be closed", func() bool { return measure.On(p.Target, none{}).Files < before.Files+24 })
}

// listeningPorts lists the TCP ports on which a node's process listens.
var listeningPorts = cluster.Define("listening ports", func(*cluster.Host, none) (ports []string, _ error) {
	ours := map[string]bool{}
	for _, fd := range must(filepath.Glob("/proc/self/fd/*")) {
		target, _ := os.Readlink(fd) // one is the directory itself, closed by now
		ours[target] = true
	}
	for _, table := range []string{"tcp", "tcp6"} {
		text, _ := os.ReadFile("/proc/self/net/" + table) // IPv6 may be off
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); f[3] == "0A" && ours["socket:["+f[9]+"]"] {
				addr, port, _ := strings.Cut(f[1], ":")
				ports = append(ports, fmt.Sprint(addr, ":", must(strconv.ParseUint(port, 16, 16))))
			}
		}
	}
	return ports, nil
})

func requireOneListener(t *testing.T, n *cluster.Node) {
	t.Helper()
	_, port, _ := net.SplitHostPort(cluster.Addrs.On(n, none{})[0])
	require.Equal(t, []string{"0100007F:" + port}, listeningPorts.On(n, none{}))
}

// TestVerbsAreChosenBetweenHosts checks the same with UCX running.
func TestOnlyTheMetadataOpensTheListener(t *testing.T) {
	p := cluster.NewPair(t, hostRoute, allBackends)
	local, remote := p.Buffers(mib)
	p.Move(xfer.Write, local, remote, cluster.Whole(local))
	requireOneListener(t, p.Target)

	md := must(metadata.Decode(cluster.GetMD.On(p.Target, none{})))
	for network, addr := range map[string]string{"tcp": md.Addrs[0], "unix": md.Socket} {
		anonymous := must(tls.Dial(network, addr, &tls.Config{InsecureSkipVerify: true}))
		answer, _ := io.ReadAll(anonymous)
		assert.Empty(t, answer)
		cluster.CloseAll(anonymous)
	}
	md.Token[0]++
	for _, backend := range []string{"shm", "tcp"} {
		n := cluster.NewNode(t, "stranger", cluster.Setup{Config: agent.Config{Backends: []string{backend}}})
		cluster.LoadMD.On(n, metadata.Encode(md))
		cluster.RequireTyped(t, cluster.Connect.Err(n, "target"), xfer.ErrPeerDown)
	}
	assert.Len(t, getEvents.On(p.Target, none{}), 1, "only the initiator ever came up")
}

var getEvents = cluster.Define("events", func(h *cluster.Host, _ none) (peers []string, _ error) {
	for _, event := range h.GetEvents() {
		peers = append(peers, event.Peer)
	}
	return peers, nil
})

func TestDataIsEncryptedUnlessBothSidesAgree(t *testing.T) {
	for _, plaintext := range [][2]bool{{false, false}, {true, false}, {false, true}, {true, true}} {
		config := agent.Config{Backends: []string{"tcp"}, Plaintext: plaintext[0]}
		us := cluster.NewNode(t, "initiator", cluster.Setup{Config: config})
		config.Plaintext = plaintext[1]
		x, target := newProxiedNode(t, config)
		p := cluster.Join(t, cluster.Route{Backend: "tcp"}, us, target)
		secret := bytes.Repeat([]byte("a secret "), 100)
		_, remote := p.Buffers(uint64(len(secret)))
		p.Run(must(p.CreateXferReq(xfer.Write, must(p.RegisterBytes(secret)), remote.List, "target")))
		assert.Equal(t, plaintext[0] && plaintext[1], strings.Contains(x.start.String(), "a secret"), plaintext)
	}
}

func TestAddresses(t *testing.T) {
	taken := listenLoopback(t).Addr().String()
	_, err := agent.New("late", agent.Config{Listen: taken})
	cluster.RequireTyped(t, err, xfer.ErrInvalid, taken, "address already in use")

	p := cluster.NewPair(t, cluster.Route{Backend: "tcp"}, func(c *agent.Config) { c.Advertise = []string{freeAddr(t)} })
	cluster.RequireTyped(t, p.MakeConnection(t.Context(), "target"), xfer.ErrPeerDown, "connection refused", "check firewalls")

	p = cluster.NewPair(t, cluster.Route{Backend: "tcp"}, func(c *agent.Config) { c.Advertise = []string{freeAddr(t), "localhost"} })
	local, remote := p.Buffers(mib)
	p.Move(xfer.Write, local, remote, cluster.Whole(local))

	// A namespace has a loopback of its own, whether or not this host's has IPv6.
	n := newHost(t, "target", nil)
	testenv.Need(t, "a kernel with IPv6", n.TryStart(agent.Config{Listen: "[::1]:0", Backends: []string{"tcp"}}))
	assert.Contains(t, cluster.Addrs.On(n, none{})[0], "[::1]:")
	local, remote = cluster.Registered(n, cluster.AllocArgs{Size: mib}), cluster.Registered(n, cluster.AllocArgs{Size: mib})
	assert.Equal(t, "tcp", moveFrom(xfer.Write, local, remote, cluster.Whole(local)).Backend)
}
