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
	"github.com/ferryxfer/ferry/xfer"
)

func runIP(batch string) error {
	cmd := exec.Command("ip", "-batch", "-")
	cmd.Stdin = strings.NewReader(batch + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, out)
	}
	return nil
}

var ip = command("ip", func(_ *host, batch string) error { return runIP(batch) })

var becomeHost = command("become a host", func(_ *host, bootID string) error {
	check(syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""))
	err := syscall.Mount("sysfs", "/sys", "sysfs", 0, "")
	if errors.Is(err, syscall.EBUSY) { // it has no network of its own
		err = nil
	}
	return errors.Join(err,
		syscall.Mount(bootID, "/proc/sys/kernel/random/boot_id", "", syscall.MS_BIND, ""),
		runIP("link set lo up"))
})

func newBootID(t *testing.T) string {
	file := filepath.Join(t.TempDir(), "boot_id")
	check(os.WriteFile(file, must(os.ReadFile("/proc/sys/kernel/random/uuid")), 0o600))
	return file
}

// newHost makes a node with its own network, PIDs, mounts and boot ID, and no agent yet.
func newHost(t *testing.T, name string, env []string) *node {
	t.Helper()
	n := spawn(t, name, setup{env: env, clone: syscall.CLONE_NEWNET | syscall.CLONE_NEWPID | syscall.CLONE_NEWNS})
	testenv.Need(t, "iproute2 and the right to mount", becomeHost.err(n, newBootID(t)))
	return n
}

var cableIsUp = define("cable is up", func(*host, none) (bool, error) {
	eth0, err := net.InterfaceByName("eth0")
	return err == nil && eth0.Flags&net.FlagRunning != 0, err
})

// twoHosts are joined by a cable, eth0 at each end. Their agents listen on every interface, as by default.
func twoHosts(t *testing.T, env ...string) (hosts [2]*node) {
	t.Helper()
	env = append([]string{"FERRY_LISTEN=", "UCX_NET_DEVICES=eth0"}, env...)
	hosts = [2]*node{newHost(t, "initiator", env), newHost(t, "target", env)}
	testenv.Need(t, "root, to join two namespaces",
		runIP(fmt.Sprintf("link add eth0 netns %d type veth peer name eth0 netns %d", hosts[0].cmd.Process.Pid, hosts[1].cmd.Process.Pid)))
	for i, n := range hosts {
		ip.on(n, fmt.Sprintf("addr add 10.9.0.%d/24 dev eth0\nlink set eth0 up", i+1))
	}
	eventually(t, "the cable", func() bool { return cableIsUp.on(hosts[0], none{}) && cableIsUp.on(hosts[1], none{}) })
	return hosts
}

func startWithBuffers(hosts [2]*node, c config, args allocArgs) (local, remote *buffer) {
	for _, n := range hosts {
		start.on(n, startArgs{n.name, c})
	}
	return registered(hosts[0], args), registered(hosts[1], args)
}

func TestTwoHostsWithNoSettings(t *testing.T) {
	local, remote := startWithBuffers(twoHosts(t), config{}, allocArgs{Kind: vram, Size: 4 * mib})
	for _, op := range bothOps {
		assert.Equal(t, xfer.Path{
			Backend: "tcp", Mechanism: "TLS streams, VRAM staged through pinned memory",
			Reason: "nvlink: the peer is on another host; shm: the peer is on another host; ucx: this host has no active RDMA device",
		}, moveFrom(op, local, remote, scattered(1, 4*mib, 32*kib, 100, upTo(32*kib))))
	}
}

func TestPartition(t *testing.T) {
	eachRoute(t, []route{{backend: "tcp"}, {backend: "ucx"}}, func(t *testing.T, r route) {
		hosts := twoHosts(t)
		us, target := hosts[0], hosts[1]
		local, remote := startWithBuffers(hosts, config{Backends: []string{r.backend}, Timeout: brief}, allocArgs{Size: 4 * mib})
		require.Equal(t, r.backend, moveFrom(xfer.Write, local, remote, whole(local)).Backend)

		l, rl := lists(local, remote, long(local))
		req := post.on(us, postArgs{xfer.Write, l, rl, "target", "never"})
		awaitChange(remote)
		ip.on(us, "neigh replace 10.9.0.2 lladdr 02:00:00:00:00:01 dev eth0") // packets vanish, and nobody is told
		ip.on(target, "neigh replace 10.9.0.1 lladdr 02:00:00:00:00:02 dev eth0")
		err := wait.err(us, req)
		requireTyped(t, err, xfer.ErrTimeout)
		requireTyped(t, err, xfer.ErrUnconfirmed)
		requireTyped(t, waitNotifs.err(target, 1), xfer.ErrPeerDown)
		deregister.on(target, remote.List)
		remote.refill()

		ip.on(us, "neigh del 10.9.0.2 dev eth0")
		ip.on(target, "neigh del 10.9.0.1 dev eth0")
		eventually(t, "a new connection", func() bool { return connect.err(us, "target") == nil })
		moveFrom(xfer.Write, local, registered(target, allocArgs{Size: 4 * mib}), whole(local))
		settle()
		remote.requireUntouched()
		assert.Empty(t, getNotifs.on(target, none{}))
	})
}

func TestUCXThatCannotReachThePeerGivesWay(t *testing.T) {
	needUCX(t)
	local, remote := startWithBuffers(twoHosts(t, "UCX_NET_DEVICES=lo", "UCX_LOG_LEVEL=fatal"),
		config{Backends: []string{"ucx", "tcp"}, Timeout: 4 * brief}, allocArgs{Size: mib})
	path := moveFrom(xfer.Write, local, remote, whole(local))
	assert.Equal(t, "tcp", path.Backend)
	assert.True(t, path.Fallback)
	assert.Contains(t, path.Reason, "check that UCX_NET_DEVICES")
	assert.Contains(t, logged.on(local.node, none{}), "slower route")
}

// Trying the addresses one by one would take 200 timeouts.
func TestManyInterfaces(t *testing.T) {
	hosts := twoHosts(t)
	var batch strings.Builder
	for i := range 100 {
		fmt.Fprintf(&batch, "link add a%d up type veth peer name b%[1]d\naddr add 10.8.%[1]d.1/24 dev a%[1]d\naddr add 10.7.%[1]d.1/24 dev b%[1]d\n", i)
	}
	// The one that works comes last, and packets for half of the others vanish.
	ip.on(hosts[1], "addr del 10.9.0.2/24 dev eth0\n"+batch.String()+"addr add 10.9.0.2/24 dev a99\nroute add 10.9.0.1 dev eth0")
	ip.on(hosts[0], "neigh add 10.9.0.9 lladdr 02:00:00:00:00:01 dev eth0\nroute add 10.8.0.0/16 via 10.9.0.9")
	local, remote := startWithBuffers(hosts, config{}, allocArgs{Size: mib})
	require.Greater(t, len(addrs.on(hosts[1], none{})), 200)
	moveFrom(xfer.Write, local, remote, whole(local))
	t.Log("the first transfer took", must(lastDuration.try(hosts[0], none{})))
}

var lastDuration = define("duration", func(h *host, _ none) (string, error) {
	telemetry, err := h.GetXferTelemetry(h.requests[len(h.requests)-1])
	return telemetry.Duration.String(), err
})

// Both sides of every pair dial at once.
func TestManyPairsAtOnce(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		var buffers []*buffer
		for i := range 12 {
			buffers = append(buffers, registered(newNode(t, strconv.Itoa(i), setup{Config: agent.Config{Backends: []string{backend}}}), allocArgs{Size: 8}))
		}
		var wg sync.WaitGroup
		for _, from := range buffers {
			for _, to := range buffers {
				a, got := from.node.host.Agent, make([]byte, 8)
				req := must(a.CreateXferReq(xfer.Read, must(a.RegisterBytes(got)), to.List, loadMD.on(from.node, getMD.on(to.node, none{}))))
				wg.Go(func() {
					assert.NoError(t, errors.Join(a.PostXferReq(req), req.Wait(deadline(t))))
					want := make([]byte, 8)
					content{Seed: to.seed}.bytes()(want, 0)
					assert.Equal(t, want, got)
				})
			}
		}
		wg.Wait()
		for _, b := range buffers {
			eventually(t, "every peer", func() bool { return connect.err(b.node, "0") == nil })
			assert.LessOrEqual(t, len(getEvents.on(b.node, none{})), len(buffers)-1, "no link was made twice")
		}
	}
}

func TestContainersShareASocketDirectory(t *testing.T) {
	for _, dir := range []string{t.TempDir(), ""} {
		config := agent.Config{SocketDir: dir}
		local := registered(newNode(t, "initiator", setup{Config: config}), allocArgs{Size: mib})
		contained := spawn(t, "target", setup{clone: syscall.CLONE_NEWNET})
		testenv.Need(t, "iproute2", ip.err(contained, "link set lo up"))
		config.Advertise = []string{freeAddr(t)}
		start.on(contained, startArgs{"target", configOf(config)})
		if remote := registered(contained, allocArgs{Size: mib}); dir != "" {
			assert.Equal(t, "shm", moveFrom(xfer.Write, local, remote, whole(local)).Backend)
		} else {
			requireTyped(t, connect.err(local.node, loadMD.on(local.node, getMD.on(contained, none{}))), xfer.ErrPeerDown)
		}
	}
}
