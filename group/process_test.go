package group

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/memreg"
)

// childArg is set in a child process that runs one test again.
const childArg = "FERRY_GROUP_TEST_CHILD"

func childCommand(t *testing.T, arg string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childArg+"="+arg)
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	return cmd
}

func stop(t *testing.T, p *os.Process) {
	require.NoError(t, p.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	must(syscall.Wait4(p.Pid, &status, syscall.WUNTRACED, nil))
	require.True(t, status.Stopped())
}

// Rank 2 resumes only after the calls have returned, so one that waited for it would fail the group.
func TestNoCallWaitsForAStoppedRank(t *testing.T) {
	const signals, messages = 100_000, 4 // the signals alone are more than the agent keeps unconfirmed
	ctx, addr := t.Context(), os.Getenv(childArg)
	join := func(rank int) *Group {
		return must(Join(ctx, Config{Rank: rank, Size: 3, Addr: addr, Agent: agent.Config{Timeout: time.Minute}}))
	}
	if addr != "" {
		g := join(2)
		for i := range uint64(messages) {
			require.NoError(t, g.Send(0, 0, filled(g, memreg.DRAM, 100+i, i)).Wait(ctx))
		}
		require.NoError(t, g.Signal(0))
		for range 2 * signals {
			require.NoError(t, g.WaitSignal(ctx, 0))
		}
		require.NoError(t, g.Close())
		return
	}
	addr = freeAddr()
	child := childCommand(t, addr)
	require.NoError(t, child.Start())
	var groups [2]*Group
	together(2, func(rank int) { groups[rank] = join(rank) })
	g, other := groups[0], groups[1]

	stop(t, child.Process)
	var ops []*Op
	var into []memreg.List
	for i := range uint64(messages) { // the sizes differ, so offers out of order would fail
		into = append(into, filled(g, memreg.DRAM, 100+i, 99))
		ops = append(ops, g.Recv(2, 0, into[i]))
		for range signals / messages {
			require.NoError(t, g.Signal(2))
		}
	}
	small := filled(other, memreg.DRAM, 8, 99)
	require.NoError(t, Wait(ctx, g.Send(1, 0, filled(g, memreg.DRAM, 8, 7)), other.Recv(0, 0, small)))
	assert.NoError(t, holds(small, 7))
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	require.NoError(t, Wait(ctx, ops...))
	for i, list := range into {
		assert.NoError(t, holds(list, uint64(i)))
	}
	require.NoError(t, g.WaitSignal(ctx, 2))

	// Close sends what is still queued.
	stop(t, child.Process)
	for range signals {
		require.NoError(t, g.Signal(2))
	}
	require.NoError(t, child.Process.Signal(syscall.SIGCONT))
	assert.NoError(t, g.Close())
	assert.NoError(t, child.Wait())
	assert.NoError(t, other.Close())
}

// inNamespaces runs the test again in network and mount namespaces of its own, and reports whether this is that run.
func inNamespaces(t *testing.T) bool {
	if os.Getenv(childArg) != "" {
		return true
	}
	_, err := exec.LookPath("ip")
	testenv.Need(t, "iproute2", err)
	child := childCommand(t, "namespaces")
	child.Env = append(child.Env, "GODEBUG=netdns=go") // libc could ask a resolver outside
	child.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		child.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		child.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		child.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	testenv.Need(t, "the right to make namespaces", child.Start())
	require.NoError(t, child.Wait())
	return false
}

func TestRankZeroListensWhereTheOthersDial(t *testing.T) {
	if !inNamespaces(t) {
		return
	}
	hosts := filepath.Join(t.TempDir(), "hosts")
	check(os.WriteFile(hosts, []byte("127.0.0.1 localhost\n127.0.1.1 debian both\n10.1.0.1 both\n10.2.0.1 second\n10.9.9.9 service\n"), 0o600))
	check(syscall.Mount("", "/", "", syscall.MS_REC|syscall.MS_PRIVATE, ""))
	check(syscall.Mount(hosts, "/etc/hosts", "", syscall.MS_BIND, ""))
	check(exec.CommandContext(t.Context(), "sh", "-ec", "ip link set lo up; ip addr add 10.1.0.1/32 dev lo; ip addr add 10.2.0.1/32 dev lo").Run())

	for _, c := range []struct {
		listen string
		hosts  []string // each rank's; a literal stands for what the name resolves to on another machine
		closed string   // where rank 0 must not listen
	}{
		{":0", []string{"debian", "10.1.0.1", "debian"}, ""},
		{":0", []string{"both", "10.1.0.1", "both"}, ""},
		{":0", []string{"second", "10.1.0.1", "second"}, ""},
		{":0", []string{"service", "10.1.0.1"}, ""},
		{":0", []string{"10.9.9.9", "10.1.0.1"}, ""},
		{":0", []string{"unknown.invalid", "10.1.0.1"}, ""},
		{":0", []string{"localhost", "localhost"}, "10.1.0.1"},
		{":0", []string{"127.0.0.1", "127.0.0.1"}, "10.1.0.1"},
		{":0", []string{"10.1.0.1", "10.1.0.1"}, "10.2.0.1"},
		{"10.1.0.1:0", []string{"debian", "10.1.0.1", "debian"}, "10.2.0.1"},
		{"10.1.0.1:0", []string{"service", "10.1.0.1"}, "10.2.0.1"},
		{"10.1.0.1:0", []string{"second", "second"}, "127.0.0.1"},
		{"127.0.0.1:0", []string{"debian", "debian"}, "10.1.0.1"},
	} {
		t.Setenv("FERRY_LISTEN", c.listen)
		groups := make([]*Group, len(c.hosts))
		together(len(groups), func(rank int) {
			var err error
			groups[rank], err = Join(t.Context(), Config{Rank: rank, Size: len(groups), Addr: c.hosts[rank] + ":29500", Timeout: 20 * time.Second})
			assert.NoError(t, err, "%+v", c)
		})
		require.NotContains(t, groups, (*Group)(nil))
		if c.closed != "" {
			_, err := net.Dial("tcp", c.closed+":29500")
			assert.ErrorIs(t, err, syscall.ECONNREFUSED, "%+v", c)
		}
		together(len(groups), func(rank int) { assert.NoError(t, groups[rank].Close()) })
	}
}
