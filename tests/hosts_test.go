package tests

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

func runBatch(program, batch string) error {
	cmd := exec.Command(program, "-batch", "-")
	cmd.Stdin = strings.NewReader(batch + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

var tc = cluster.Command("tc", func(_ *cluster.Host, batch string) error { return runBatch("tc", batch) })

var ip = cluster.Command("ip", func(_ *cluster.Host, batch string) error { return runBatch("ip", batch) })

var becomeHost = cluster.Command("become a host", func(_ *cluster.Host, bootID string) error {
	check(syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""))
	err := syscall.Mount("sysfs", "/sys", "sysfs", 0, "")
	if errors.Is(err, syscall.EBUSY) { // it has no network of its own
		err = nil
	}
	return errors.Join(err,
		syscall.Mount(bootID, "/proc/sys/kernel/random/boot_id", "", syscall.MS_BIND, ""),
		runBatch("ip", "link set lo up"))
})

func newBootID(t *testing.T) string {
	file := filepath.Join(t.TempDir(), "boot_id")
	check(os.WriteFile(file, must(os.ReadFile("/proc/sys/kernel/random/uuid")), 0o600))
	return file
}

// newHost makes a node with its own network, PIDs, mounts and boot ID, and no agent yet.
func newHost(t *testing.T, name string, env []string) *cluster.Node {
	t.Helper()
	n := cluster.Spawn(t, name, cluster.Setup{Env: env, Clone: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID | syscall.CLONE_NEWNS})
	testenv.Need(t, "iproute2 and the right to mount", becomeHost.Err(n, newBootID(t)))
	return n
}

var cableIsUp = cluster.Define("cable is up", func(*cluster.Host, none) (bool, error) {
	eth0, err := net.InterfaceByName("eth0")
	return err == nil && eth0.Flags&net.FlagRunning != 0, err
})

// twoHosts are joined by a cable, eth0 at each end. Their agents listen on every interface, as by default.
func twoHosts(t *testing.T, env ...string) (hosts [2]*cluster.Node) {
	t.Helper()
	env = append([]string{"FERRY_LISTEN=", "UCX_NET_DEVICES=eth0"}, env...)
	hosts = [2]*cluster.Node{newHost(t, "initiator", env), newHost(t, "target", env)}
	testenv.Need(t, "root, to join two namespaces",
		runBatch("ip", fmt.Sprintf("link add eth0 netns %d type veth peer name eth0 netns %d", hosts[0].Cmd.Process.Pid, hosts[1].Cmd.Process.Pid)))
	for i, n := range hosts {
		ip.On(n, fmt.Sprintf("addr add 10.9.0.%d/24 dev eth0\nlink set eth0 up", i+1))
	}
	cluster.Eventually(t, "the cable", func() bool { return cableIsUp.On(hosts[0], none{}) && cableIsUp.On(hosts[1], none{}) })
	return hosts
}

// oneHost is two nodes on the first of twoHosts. They share its loopback and its eth0.
func oneHost(t *testing.T, env ...string) [2]*cluster.Node {
	t.Helper()
	first := twoHosts(t, env...)[0]
	_, err := exec.LookPath("nsenter")
	testenv.Need(t, "nsenter", err)
	return [2]*cluster.Node{first, cluster.Spawn(t, "target", cluster.Setup{
		Env:  append([]string{"UCX_NET_DEVICES=eth0"}, env...),
		Wrap: []string{"nsenter", "--net", "--mount", "--target", strconv.Itoa(first.Cmd.Process.Pid)},
	})}
}

func startWithBuffers(hosts [2]*cluster.Node, c agent.Config, args cluster.AllocArgs) (local, remote *cluster.Buffer) {
	for _, n := range hosts {
		n.Start(c)
	}
	return cluster.Registered(hosts[0], args), cluster.Registered(hosts[1], args)
}

func TestTwoHostsWithNoSettings(t *testing.T) {
	local, remote := startWithBuffers(twoHosts(t), agent.Config{}, cluster.AllocArgs{Kind: vram, Size: 4 * mib})
	for _, op := range cluster.BothOps {
		assert.Equal(t, xfer.Path{
			Backend: "tcp", Mechanism: "TLS streams, VRAM staged through pinned memory",
			Reason: "nvlink: the peer is on another host; shm: the peer is on another host; ucx: this host has no active RDMA device",
		}, moveFrom(op, local, remote, cluster.Scattered(1, 4*mib, 32*kib, 100, cluster.UpTo(32*kib))))
	}
}

// partitionable returns two nodes and a switch. While it is set, packets between them vanish, and nobody is told.
func partitionable(t *testing.T, backend string) (hosts [2]*cluster.Node, cut func(bool)) {
	if backend == "ucx" { // its TCP runs only on loopback
		hosts = oneHost(t, "FERRY_LISTEN=127.0.0.1:0", "UCX_NET_DEVICES=lo")
		return hosts, func(cut bool) {
			tc.On(hosts[0], map[bool]string{true: "qdisc add dev lo root pfifo limit 0", false: "qdisc del dev lo root"}[cut])
		}
	}
	hosts = twoHosts(t)
	return hosts, func(cut bool) {
		format := map[bool]string{true: "neigh replace 10.9.0.%d lladdr 02:00:00:00:00:01 dev eth0", false: "neigh del 10.9.0.%d dev eth0"}[cut]
		for i, n := range hosts {
			ip.On(n, fmt.Sprintf(format, 2-i))
		}
	}
}

func TestPartition(t *testing.T) {
	eachRoute(t, []cluster.Route{{Backend: "tcp"}, {Backend: "ucx"}}, func(t *testing.T, r cluster.Route) {
		hosts, cut := partitionable(t, r.Backend)
		us, target := hosts[0], hosts[1]
		local, remote := startWithBuffers(hosts, agent.Config{Backends: []string{r.Backend}, Timeout: brief}, cluster.AllocArgs{Size: 4 * mib})
		require.Equal(t, r.Backend, moveFrom(xfer.Write, local, remote, cluster.Whole(local)).Backend)

		l, rl := cluster.Lists(local, remote, cluster.Long(local))
		req := cluster.Post.On(us, cluster.PostArgs{Op: xfer.Write, Local: l, Remote: rl, Peer: "target", Notif: "never"})
		cluster.AwaitChange(remote)
		cut(true)
		err := cluster.Wait.Err(us, req)
		cluster.RequireTyped(t, err, xfer.ErrTimeout)
		cluster.RequireTyped(t, err, xfer.ErrUnconfirmed)
		cluster.RequireTyped(t, cluster.WaitNotifs.Err(target, 1), xfer.ErrPeerDown)
		cluster.Deregister.On(target, remote.List)
		remote.Refill()

		cut(false)
		cluster.Eventually(t, "a new connection", func() bool { return cluster.Connect.Err(us, "target") == nil })
		moveFrom(xfer.Write, local, cluster.Registered(target, cluster.AllocArgs{Size: 4 * mib}), cluster.Whole(local))
		settle()
		remote.RequireUntouched()
		assert.Empty(t, cluster.GetNotifs.On(target, none{}))
	})
}

func TestUCXThatCannotReachThePeerGivesWay(t *testing.T) {
	needUCX(t)
	hosts := oneHost(t, "UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "UCX_TCP_PORT_RANGE=20000-20099", "UCX_LOG_LEVEL=fatal")
	// A firewall shuts UCX's ports. Its rule has to come before the one for local addresses.
	ip.On(hosts[0], "rule add pref 2 lookup local\nrule del pref 0\nrule add pref 1 ipproto tcp dport 20000-20099 unreachable")
	local, remote := startWithBuffers(hosts, agent.Config{Backends: []string{"ucx", "tcp"}, Timeout: 4 * brief}, cluster.AllocArgs{Size: mib})
	path := moveFrom(xfer.Write, local, remote, cluster.Whole(local))
	assert.Equal(t, "tcp", path.Backend)
	assert.True(t, path.Fallback)
	assert.Contains(t, path.Reason, "check that UCX_NET_DEVICES")
	assert.Contains(t, cluster.Logged.On(local.Node, none{}), "slower route")
}

// Trying the addresses one by one would take 200 timeouts.
func TestManyInterfaces(t *testing.T) {
	hosts := twoHosts(t)
	var batch strings.Builder
	for i := range 100 {
		fmt.Fprintf(&batch, "link add a%d up type veth peer name b%[1]d\naddr add 10.8.%[1]d.1/24 dev a%[1]d\naddr add 10.7.%[1]d.1/24 dev b%[1]d\n", i)
	}
	// The one that works comes last, and packets for half of the others vanish.
	ip.On(hosts[1], "addr del 10.9.0.2/24 dev eth0\n"+batch.String()+"addr add 10.9.0.2/24 dev a99\nroute add 10.9.0.1 dev eth0")
	ip.On(hosts[0], "neigh add 10.9.0.9 lladdr 02:00:00:00:00:01 dev eth0\nroute add 10.8.0.0/16 via 10.9.0.9")
	local, remote := startWithBuffers(hosts, agent.Config{}, cluster.AllocArgs{Size: mib})
	require.Greater(t, len(cluster.Addrs.On(hosts[1], none{})), 200)
	moveFrom(xfer.Write, local, remote, cluster.Whole(local))
	t.Log("the first transfer took", must(lastDuration.Try(hosts[0], none{})))
}

var lastDuration = cluster.Define("duration", func(h *cluster.Host, _ none) (string, error) {
	telemetry, err := h.GetXferTelemetry(h.Requests[len(h.Requests)-1])
	return telemetry.Duration.String(), err
})

// Both sides of every pair dial at once.
func TestManyPairsAtOnce(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		var buffers []*cluster.Buffer
		for i := range 12 {
			buffers = append(buffers, cluster.Registered(cluster.NewNode(t, strconv.Itoa(i), cluster.Setup{Config: agent.Config{Backends: []string{backend}}}), cluster.AllocArgs{Size: 8}))
		}
		var wg sync.WaitGroup
		for _, from := range buffers {
			for _, to := range buffers {
				a, got := from.Node.Host.Agent, make([]byte, 8)
				req := must(a.CreateXferReq(xfer.Read, must(a.RegisterBytes(got)), to.List, cluster.LoadMD.On(from.Node, cluster.GetMD.On(to.Node, none{}))))
				wg.Go(func() {
					assert.NoError(t, errors.Join(a.PostXferReq(req), req.Wait(cluster.Deadline(t))))
					want := make([]byte, 8)
					cluster.Content{Seed: to.Seed}.Bytes()(want, 0)
					assert.Equal(t, want, got)
				})
			}
		}
		wg.Wait()
		for _, b := range buffers {
			cluster.Eventually(t, "every peer", func() bool { return cluster.Connect.Err(b.Node, "0") == nil })
			assert.LessOrEqual(t, len(getEvents.On(b.Node, none{})), len(buffers)-1, "no link was made twice")
		}
	}
}

func TestContainersShareASocketDirectory(t *testing.T) {
	for _, dir := range []string{t.TempDir(), ""} {
		config := agent.Config{SocketDir: dir}
		local := cluster.Registered(cluster.NewNode(t, "initiator", cluster.Setup{Config: config}), cluster.AllocArgs{Size: mib})
		contained := cluster.Spawn(t, "target", cluster.Setup{Clone: syscall.CLONE_NEWNET})
		testenv.Need(t, "iproute2", ip.Err(contained, "link set lo up"))
		config.Advertise = []string{freeAddr(t)}
		contained.Start(config)
		if remote := cluster.Registered(contained, cluster.AllocArgs{Size: mib}); dir != "" {
			assert.Equal(t, "shm", moveFrom(xfer.Write, local, remote, cluster.Whole(local)).Backend)
		} else {
			cluster.RequireTyped(t, cluster.Connect.Err(local.Node, cluster.LoadMD.On(local.Node, cluster.GetMD.On(contained, none{}))), xfer.ErrPeerDown)
		}
	}
}
