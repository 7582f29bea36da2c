package tests

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

var ucxRoute = cluster.Route{Backend: "ucx"}

var signalHandlers = cluster.Define("signal handlers", func(*cluster.Host, none) (all [32][4]uintptr, _ error) {
	for sig := range all {
		_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(sig), 0, uintptr(unsafe.Pointer(&all[sig])), 8, 0, 0)
	}
	return all, nil
})

var environment = cluster.Define("environment", func(*cluster.Host, none) ([]string, error) { return os.Environ(), nil })

func TestUCXLeavesTheProcessAlone(t *testing.T) {
	needUCX(t)
	target := cluster.Spawn(t, "target", cluster.Setup{Child: true})
	handlers, env := signalHandlers.On(target, none{}), environment.On(target, none{})
	target.Start(ucxRoute.Config())
	p := cluster.Join(t, ucxRoute, cluster.NewNode(t, "initiator", cluster.Setup{Config: ucxRoute.Config()}), target)
	local, remote := p.Buffers(4 * mib)
	assert.Contains(t, p.Move(xfer.Write, local, remote, cluster.Whole(local)).Mechanism, "put")
	assert.Contains(t, p.Move(xfer.Read, local, remote, cluster.Scattered(1, 4*mib, 512, 4096, cluster.Fixed(512))).Mechanism, "packed")
	assert.Equal(t, handlers, signalHandlers.On(target, none{}))
	assert.Equal(t, env, environment.On(target, none{}))
}

func TestUCXThatIsBrokenSaysWhatToDo(t *testing.T) {
	dir := t.TempDir()
	check(os.WriteFile(filepath.Join(dir, "libucp.so.0"), []byte("not a library"), 0o600))
	n := cluster.Spawn(t, "broken", cluster.Setup{Env: []string{"LD_LIBRARY_PATH=" + dir}})
	cluster.RequireTyped(t, n.TryStart(ucxRoute.Config()), xfer.ErrNotSupported, "libucp.so.0", "install UCX 1.13 or later")
	n.Start(agent.Config{}) // unless it is named, nothing needs it

	needUCX(t)
	both := agent.Config{Backends: []string{"ucx", "tcp"}}
	env := []string{"UCX_TLS=tcp", "UCX_LOG_LEVEL=fatal"}
	nodes := [2]*cluster.Node{cluster.Spawn(t, "initiator", cluster.Setup{Env: env}), cluster.Spawn(t, "target", cluster.Setup{Env: env, Clone: syscall.CLONE_NEWNS})}
	testenv.Need(t, "the right to mount", hideInterfaces.Err(nodes[1], none{}))
	local, remote := startWithBuffers(nodes, both, cluster.AllocArgs{Size: mib})
	path := moveFrom(xfer.Write, local, remote, cluster.Whole(local))
	assert.Equal(t, "tcp", path.Backend)
	assert.Contains(t, path.Reason, "check UCX_TLS and UCX_NET_DEVICES")
}

// hideInterfaces leaves UCX with no device. It needs a mount namespace.
var hideInterfaces = cluster.Command("hide interfaces", func(*cluster.Host, none) error {
	check(syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""))
	return syscall.Mount("tmpfs", "/sys/class/net", "tmpfs", 0, "")
})

// UCX's TCP authenticates nobody and checks no address.
func TestUCXOpensNoPortToTheNetwork(t *testing.T) {
	needUCX(t)
	if onVerbs {
		t.Skip("it needs a host with no RDMA device")
	}
	const loopback = "127.0.0.1:0"
	both := agent.Config{Backends: []string{"ucx", "tcp"}, Listen: loopback}
	for _, c := range []struct {
		name   string
		hosts  func(*testing.T, ...string) [2]*cluster.Node
		config agent.Config
		env    []string
		want   string
	}{
		{"beside tcp", oneHost, both, nil, "tcp"},
		{"beside tcp, by UCX_TLS", oneHost, both, []string{"UCX_TLS=tcp"}, "ucx"},
		{"alone", oneHost, agent.Config{Backends: []string{"ucx"}, Listen: loopback}, nil, "ucx"},
		{"alone, on all devices", oneHost, agent.Config{Backends: []string{"ucx"}, Listen: loopback}, []string{"UCX_NET_DEVICES=all"}, "ucx"},
		{"between hosts", twoHosts, agent.Config{Backends: both.Backends}, []string{"UCX_TLS=tcp"}, "tcp"},
	} {
		t.Run(c.name, func(t *testing.T) {
			hosts := c.hosts(t, c.env...)
			local, remote := startWithBuffers(hosts, c.config, cluster.AllocArgs{Size: mib})
			path := moveFrom(xfer.Write, local, remote, cluster.Whole(local))
			if assert.Equal(t, c.want, path.Backend, path); c.want == "ucx" {
				assert.Contains(t, path.Mechanism, "over tcp/lo")
			}
			for _, n := range hosts {
				_, own, _ := net.SplitHostPort(cluster.Addrs.On(n, none{})[0])
				for _, listener := range listeningPorts.On(n, none{}) {
					if addr, port, _ := strings.Cut(listener, ":"); port != own {
						assert.Equal(t, "0100007F", addr, "%s listens beyond 127.0.0.1", n.Name)
						assert.Equal(t, "ucx", c.want, "%s has started UCX", n.Name)
					}
				}
			}
		})
	}
}

// verbsPair has default settings, and a target that the Unix socket does not reach.
func verbsPair(t *testing.T) *cluster.Pair {
	if !onVerbs {
		t.Skip("it needs an RDMA device; make test-rdma gives it one")
	}
	target := cluster.Spawn(t, "target", cluster.Setup{Clone: syscall.CLONE_NEWNS})
	becomeHost.On(target, newBootID(t))
	target.Start(agent.Config{})
	return cluster.Join(t, ucxRoute, cluster.NewNode(t, "initiator", cluster.Setup{}), target)
}

func TestVerbsAreChosenBetweenHosts(t *testing.T) {
	p := verbsPair(t)
	local, remote := p.Buffers(mib)
	for _, op := range cluster.BothOps {
		assert.False(t, p.Move(op, local, remote, cluster.Whole(local)).Fallback)
	}
	requireOneListener(t, p.Target)
}

var limitLockedMemory = cluster.Command("limit locked memory", func(*cluster.Host, none) error {
	check(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 * kib, Max: 64 * kib}))
	return syscall.Setuid(65534) // root ignores the limit
})

func TestVerbsUnderALowLockedMemoryLimit(t *testing.T) {
	p := verbsPair(t)
	limitLockedMemory.On(p.Target, none{})
	p.Route.Backend = "tcp"
	local, remote := p.Buffers(mib)
	path := p.Move(xfer.Write, local, remote, cluster.Whole(local))
	require.True(t, path.Fallback)
	assert.Contains(t, path.Reason, "the limit is 64 KiB: set `ulimit -l unlimited`")
}

// Completions that come while a worker goes to sleep must still wake it.
func TestVerbsLoseNoCompletion(t *testing.T) {
	p := verbsPair(t)
	local, remote := p.Buffers(256 * kib)
	for _, op := range cluster.BothOps {
		req := p.Create(op, local, remote, cluster.Whole(local))
		for range 500 {
			p.Run(req)
		}
		cluster.RequireMoved(op, local, remote, cluster.Whole(local))
	}
}
