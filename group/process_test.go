package group

import (
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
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
