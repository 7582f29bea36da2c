package tests

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/xfer"
)

var ucxRoute = route{backend: "ucx"}

var signalHandlers = define("signal handlers", func(*host, none) (all [32][4]uintptr, _ error) {
	for sig := range all {
		_, _, _ = syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(sig), 0, uintptr(unsafe.Pointer(&all[sig])), 8, 0, 0)
	}
	return all, nil
})

var environment = define("environment", func(*host, none) ([]string, error) { return os.Environ(), nil })

func TestUCXLeavesTheProcessAlone(t *testing.T) {
	needUCX(t)
	target := spawn(t, "target", setup{child: true})
	handlers, env := signalHandlers.on(target, none{}), environment.on(target, none{})
	start.on(target, startArgs{"target", configOf(ucxRoute.config())})
	p := join(t, ucxRoute, newNode(t, "initiator", setup{Config: ucxRoute.config()}), target)
	local, remote := p.buffers(4 * mib)
	assert.Contains(t, p.move(xfer.Write, local, remote, whole(local)).Mechanism, "put")
	assert.Contains(t, p.move(xfer.Read, local, remote, scattered(1, 4*mib, 512, 4096, fixed(512))).Mechanism, "packed")
	assert.Equal(t, handlers, signalHandlers.on(target, none{}))
	assert.Equal(t, env, environment.on(target, none{}))
}

func TestUCXThatIsBrokenSaysWhatToDo(t *testing.T) {
	dir := t.TempDir()
	check(os.WriteFile(filepath.Join(dir, "libucp.so.0"), []byte("not a library"), 0o600))
	n := spawn(t, "broken", setup{env: []string{"LD_LIBRARY_PATH=" + dir}})
	requireTyped(t, start.err(n, startArgs{"broken", configOf(ucxRoute.config())}), xfer.ErrNotSupported, "libucp.so.0", "install UCX 1.13 or later")
	start.on(n, startArgs{"broken", config{}}) // unless it is named, nothing needs it

	needUCX(t)
	both := agent.Config{Backends: []string{"ucx", "tcp"}}
	p := join(t, route{backend: "tcp"}, newNode(t, "initiator", setup{Config: both}),
		newNode(t, "target", setup{Config: both, env: []string{"UCX_NET_DEVICES=nosuch0", "UCX_LOG_LEVEL=fatal"}}))
	local, remote := p.buffers(mib)
	assert.Contains(t, p.move(xfer.Write, local, remote, whole(local)).Reason, "check UCX_TLS and UCX_NET_DEVICES")
}

// verbsPair has default settings, and a target that the Unix socket does not reach.
func verbsPair(t *testing.T) *pair {
	if !onVerbs {
		t.Skip("it needs an RDMA device; make test-rdma gives it one")
	}
	target := spawn(t, "target", setup{clone: syscall.CLONE_NEWNS})
	becomeHost.on(target, newBootID(t))
	start.on(target, startArgs{"target", config{}})
	return join(t, ucxRoute, newNode(t, "initiator", setup{}), target)
}

func TestVerbsAreChosenBetweenHosts(t *testing.T) {
	p := verbsPair(t)
	local, remote := p.buffers(mib)
	for _, op := range bothOps {
		assert.False(t, p.move(op, local, remote, whole(local)).Fallback)
	}
	requireOneListener(t, p.target)
}

var limitLockedMemory = command("limit locked memory", func(*host, none) error {
	check(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 * kib, Max: 64 * kib}))
	return syscall.Setuid(65534) // root ignores the limit
})

func TestVerbsUnderALowLockedMemoryLimit(t *testing.T) {
	p := verbsPair(t)
	limitLockedMemory.on(p.target, none{})
	p.route.backend = "tcp"
	local, remote := p.buffers(mib)
	path := p.move(xfer.Write, local, remote, whole(local))
	require.True(t, path.Fallback)
	assert.Contains(t, path.Reason, "the limit is 64 KiB: set `ulimit -l unlimited`")
}

// Completions that come while a worker goes to sleep must still wake it.
func TestVerbsLoseNoCompletion(t *testing.T) {
	p := verbsPair(t)
	local, remote := p.buffers(256 * kib)
	for _, op := range bothOps {
		req := p.create(op, local, remote, whole(local))
		for range 500 {
			p.run(req)
		}
		requireMoved(op, local, remote, whole(local))
	}
}
