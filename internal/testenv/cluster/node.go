package cluster

import (
	"errors"
	"io"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/memreg"
)

const nodeEnv = "FERRY_TEST_NODE"

// Node is an agent that a test steers, in this process or in a child.
type Node struct {
	T    testing.TB
	Name string
	Host *Host // if it is in this process

	client *rpc.Client
	Cmd    *exec.Cmd
	Dead   bool
}

// Host is the node's own side.
type Host struct {
	*agent.Agent
	frees    map[uint64]func()
	Requests []*agent.Request
	log      LockedBuffer
	config   func() agent.Config           // if set, it replaces the one that the parent sends
	storage  func(size uint64) memreg.List // if set, all memory comes from it, and only the agent can touch that
}

// Serve runs a child's node until its parent is done with it. Config may be nil.
func Serve(config func() agent.Config) {
	check(rpc.RegisterName("Node", service{&Host{frees: map[uint64]func(){}, config: config}}))
	rpc.ServeConn(must(net.FileConn(os.NewFile(3, "test"))))
}

// Setup says where and how a node runs.
type Setup struct {
	agent.Config
	Child bool
	Env   []string
	// Wrap is a command that runs the child, and Clone its namespaces.
	Wrap  []string
	Clone uintptr
}

// NewNode makes a node with an agent, which closes when the test ends.
func NewNode(t testing.TB, name string, s Setup) *Node {
	t.Helper()
	n := Spawn(t, name, s)
	n.Start(s.Config)
	return n
}

// Spawn makes a node that has no agent yet.
func Spawn(t testing.TB, name string, s Setup) *Node {
	t.Helper()
	n := &Node{T: t, Name: name}
	t.Cleanup(n.Close)
	if !s.Child && s.Env == nil && s.Wrap == nil && s.Clone == 0 {
		n.Host = &Host{frees: map[uint64]func(){}}
		return n
	}
	fds := must(syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0))
	ours, theirs := os.NewFile(uintptr(fds[0]), "node"), os.NewFile(uintptr(fds[1]), "node")
	defer CloseAll(ours, theirs)
	argv := append(slices.Clip(s.Wrap), must(os.Executable()), "-test.run="+only(t))
	n.Cmd = exec.Command(argv[0], argv[1:]...)
	n.Cmd.Env = append(append(os.Environ(), nodeEnv+"=1", "GORACE=halt_on_error=1 atexit_sleep_ms=0"), s.Env...)
	n.Cmd.ExtraFiles, n.Cmd.Stdout, n.Cmd.Stderr = []*os.File{theirs}, os.Stderr, os.Stderr
	n.Cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: s.Clone}
	if s.Clone != 0 && os.Geteuid() != 0 {
		n.Cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		n.Cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{ContainerID: 0, HostID: os.Geteuid(), Size: 1}}
		n.Cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{ContainerID: 0, HostID: os.Getegid(), Size: 1}}
	}
	err := n.Cmd.Start()
	if n.Dead = err != nil; s.Clone != 0 {
		testenv.Need(t, "the right to make namespaces", err)
	}
	require.NoError(t, err)
	n.client = rpc.NewClient(must(net.FileConn(ours)))
	return n
}

// CloseAll closes each, and ignores errors.
func CloseAll(closers ...io.Closer) {
	for _, c := range closers {
		_ = c.Close()
	}
}

func (n *Node) signal(sig syscall.Signal) {
	n.T.Helper()
	require.NoError(n.T, n.Cmd.Process.Signal(sig))
}

// Stop returns once every thread of the child has stopped.
func (n *Node) Stop() {
	n.T.Helper()
	n.signal(syscall.SIGSTOP)
	var status syscall.WaitStatus
	must(syscall.Wait4(n.Cmd.Process.Pid, &status, syscall.WUNTRACED, nil))
	require.True(n.T, status.Stopped())
}

// Resume undoes Stop.
func (n *Node) Resume() { n.signal(syscall.SIGCONT) }

// Kill returns once the child has died of SIGKILL.
func (n *Node) Kill() {
	n.T.Helper()
	n.signal(syscall.SIGKILL)
	require.Error(n.T, n.Cmd.Wait())
	CloseAll(n.client)
	n.Dead = true
}

// Close checks that the node shuts down cleanly.
func (n *Node) Close() {
	if n.Dead {
		return
	}
	n.Dead = true
	if n.Cmd != nil {
		n.Resume()
	}
	err := ShutDown.Err(n, none{})
	if n.Cmd != nil {
		if CloseAll(n.client); err != nil {
			n.signal(syscall.SIGKILL)
		}
		err = errors.Join(err, n.Cmd.Wait())
	}
	if err != nil {
		n.T.Errorf("closing %s: %v", n.Name, err)
	}
}

// IsChild reports whether Spawn started this process, which must then call Serve.
func IsChild() bool { return os.Getenv(nodeEnv) != "" }

// only is the pattern that selects t. It leads a child to Serve where no TestMain does.
func only(t testing.TB) string {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
}
