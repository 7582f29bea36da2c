package tests

import (
	"bytes"
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/xfer"
)

const nodeEnv = "FERRY_TEST_NODE"

// node is an agent that a test steers, in this process or in a child.
type node struct {
	t    testing.TB
	name string
	host *host // if it is in this process

	client *rpc.Client
	cmd    *exec.Cmd
	dead   bool
}

// host is the node's own side.
type host struct {
	*agent.Agent
	frees    map[uint64]func()
	requests []*agent.Request
	log      lockedBuffer
}

// action is a function that a test can run in a node.
type action[A, R any] struct {
	name string
	run  func(*host, A) (R, error)
}

type none = struct{}

var actions = map[string]func(*host, []byte) ([]byte, error){}

// box lets gob carry any value, even an empty one.
type box[T any] struct {
	Set   bool
	Value T
}

func encode[T any](v T) []byte {
	var buf bytes.Buffer
	if _, empty := any(v).(none); !empty {
		check(gob.NewEncoder(&buf).Encode(box[T]{true, v}))
	}
	return buf.Bytes()
}

func decode[T any](data []byte) T {
	var b box[T]
	if len(data) > 0 {
		check(gob.NewDecoder(bytes.NewReader(data)).Decode(&b))
	}
	return b.Value
}

func define[A, R any](name string, run func(*host, A) (R, error)) action[A, R] {
	actions[name] = func(h *host, arg []byte) ([]byte, error) {
		result, err := run(h, decode[A](arg))
		return encode(result), err
	}
	return action[A, R]{name, run}
}

func command[A any](name string, run func(*host, A) error) action[A, none] {
	return define(name, func(h *host, arg A) (none, error) { return none{}, run(h, arg) })
}

// Message is an action's argument or result on its way between processes.
type Message struct {
	Action    string
	Data      []byte
	Error     string
	Sentinels []int
}

// Node is the RPC service of a child.
type Node struct{ host *host }

func (n Node) Run(in Message, out *Message) error {
	var err error
	out.Data, err = actions[in.Action](n.host, in.Data)
	out.setError(err)
	return nil
}

func (m *Message) setError(err error) {
	for i, kind := range xfer.Kinds {
		if errors.Is(err, kind.Err) {
			m.Sentinels = append(m.Sentinels, i)
		}
	}
	if err != nil {
		m.Error = err.Error()
	}
}

func (m *Message) err() error {
	if m.Error == "" {
		return nil
	}
	e := childError{text: m.Error}
	for _, i := range m.Sentinels {
		e.sentinels = append(e.sentinels, xfer.Kinds[i].Err)
	}
	return e
}

func (a action[A, R]) try(n *node, arg A) (result R, err error) {
	if n.host != nil {
		return a.run(n.host, arg)
	}
	var out Message
	select {
	case call := <-n.client.Go("Node.Run", Message{Action: a.name, Data: encode(arg)}, &out, nil).Done:
		err = call.Error
	case <-time.After(patience):
		return result, fmt.Errorf("%s hung in %s", a.name, n.name)
	}
	return decode[R](out.Data), cmp.Or(err, out.err())
}

type childError struct {
	text      string
	sentinels []error
}

func (e childError) Error() string   { return e.text }
func (e childError) Unwrap() []error { return e.sentinels }

func (a action[A, R]) on(n *node, arg A) R {
	n.t.Helper()
	result, err := a.try(n, arg)
	require.NoError(n.t, err, "%s in %s", a.name, n.name)
	return result
}

func (a action[A, R]) err(n *node, arg A) error {
	_, err := a.try(n, arg)
	return err
}

func serveNode() {
	check(rpc.Register(Node{new(host)}))
	rpc.ServeConn(must(net.FileConn(os.NewFile(3, "test"))))
}

// setup says where and how a node runs.
type setup struct {
	agent.Config
	child bool
	env   []string
	// wrap is a command that runs the child, and clone its namespaces.
	wrap  []string
	clone uintptr
}

func newNode(t testing.TB, name string, s setup) *node {
	t.Helper()
	n := spawn(t, name, s)
	start.on(n, startArgs{name, configOf(s.Config)})
	return n
}

// spawn makes a node that has no agent yet.
func spawn(t testing.TB, name string, s setup) *node {
	t.Helper()
	n := &node{t: t, name: name}
	t.Cleanup(n.close)
	if !s.child && s.env == nil && s.wrap == nil && s.clone == 0 {
		n.host = new(host)
		return n
	}
	fds := must(syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0))
	ours, theirs := os.NewFile(uintptr(fds[0]), "node"), os.NewFile(uintptr(fds[1]), "node")
	defer closeAll(ours, theirs)
	argv := append(slices.Clip(s.wrap), must(os.Executable()))
	n.cmd = exec.Command(argv[0], argv[1:]...)
	n.cmd.Env = append(append(os.Environ(), nodeEnv+"=1", "GORACE=halt_on_error=1 atexit_sleep_ms=0"), s.env...)
	n.cmd.ExtraFiles, n.cmd.Stdout, n.cmd.Stderr = []*os.File{theirs}, os.Stderr, os.Stderr
	n.cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: s.clone}
	if s.clone != 0 && os.Geteuid() != 0 {
		n.cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		n.cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{ContainerID: 0, HostID: os.Geteuid(), Size: 1}}
		n.cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{ContainerID: 0, HostID: os.Getegid(), Size: 1}}
	}
	err := n.cmd.Start()
	if n.dead = err != nil; s.clone != 0 {
		testenv.Need(t, "the right to make namespaces", err)
	}
	require.NoError(t, err)
	n.client = rpc.NewClient(must(net.FileConn(ours)))
	return n
}

func closeAll(closers ...io.Closer) {
	for _, c := range closers {
		_ = c.Close()
	}
}

func (n *node) signal(sig syscall.Signal) {
	n.t.Helper()
	require.NoError(n.t, n.cmd.Process.Signal(sig))
}

// stop returns once every thread of the child has stopped.
func (n *node) stop() {
	n.t.Helper()
	n.signal(syscall.SIGSTOP)
	var status syscall.WaitStatus
	must(syscall.Wait4(n.cmd.Process.Pid, &status, syscall.WUNTRACED, nil))
	require.True(n.t, status.Stopped())
}

func (n *node) resume() { n.signal(syscall.SIGCONT) }

func (n *node) kill() {
	n.t.Helper()
	n.signal(syscall.SIGKILL)
	require.Error(n.t, n.cmd.Wait())
	closeAll(n.client)
	n.dead = true
}

// close checks that the node shuts down cleanly.
func (n *node) close() {
	if n.dead {
		return
	}
	n.dead = true
	if n.cmd != nil {
		n.resume()
	}
	err := shutDown.err(n, none{})
	if n.cmd != nil {
		if closeAll(n.client); err != nil {
			n.signal(syscall.SIGKILL)
		}
		err = errors.Join(err, n.cmd.Wait())
	}
	if err != nil {
		n.t.Errorf("closing %s: %v", n.name, err)
	}
}
