package cluster

import (
	"bytes"
	"cmp"
	"encoding/gob"
	"errors"
	"fmt"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/xfer"
)

// Action is a function that a test can run in a node.
type Action[A, R any] struct {
	name string
	Run  func(*Host, A) (R, error)
}

type none = struct{}

var actions = map[string]func(*Host, []byte) ([]byte, error){}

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

// Define makes an action. Call it only in a package-level declaration, so that children know the name too.
func Define[A, R any](name string, run func(*Host, A) (R, error)) Action[A, R] {
	actions[name] = func(h *Host, arg []byte) ([]byte, error) {
		result, err := run(h, decode[A](arg))
		return encode(result), err
	}
	return Action[A, R]{name, run}
}

// Command is Define for an action with no result.
func Command[A any](name string, run func(*Host, A) error) Action[A, none] {
	return Define(name, func(h *Host, arg A) (none, error) { return none{}, run(h, arg) })
}

// Message is an action's argument or result on its way between processes.
type Message struct {
	Action    string
	Data      []byte
	Error     string
	Sentinels []int
}

// service is the RPC service of a child.
type service struct{ host *Host }

func (n service) Run(in Message, out *Message) error {
	var err error
	out.Data, err = actions[in.Action](n.host, in.Data)
	out.SetError(err)
	return nil
}

// sentinels are the errors that keep their identity between processes.
var sentinels = []error{
	xfer.ErrInvalid, xfer.ErrNotRegistered, xfer.ErrMismatch, xfer.ErrUnknownPeer, xfer.ErrBadMetadata, xfer.ErrNotPosted,
	xfer.ErrActive, xfer.ErrLimit, xfer.ErrNotSupported, xfer.ErrClosed, xfer.ErrNoRoute, xfer.ErrSlowPath, xfer.ErrBacklog,
	xfer.ErrStale, xfer.ErrPeerDown, xfer.ErrTimeout, xfer.ErrCanceled, xfer.ErrFenced, xfer.ErrFault, xfer.ErrUnconfirmed, xfer.ErrHeld,
}

// SetError stores err's text and sentinels.
func (m *Message) SetError(err error) {
	for i, kind := range sentinels {
		if errors.Is(err, kind) {
			m.Sentinels = append(m.Sentinels, i)
		}
	}
	if err != nil {
		m.Error = err.Error()
	}
}

// Err rebuilds the error that SetError stored.
func (m *Message) Err() error {
	if m.Error == "" {
		return nil
	}
	e := childError{text: m.Error}
	for _, i := range m.Sentinels {
		e.sentinels = append(e.sentinels, sentinels[i])
	}
	return e
}

// Try runs the action in n.
func (a Action[A, R]) Try(n *Node, arg A) (result R, err error) {
	if n.Host != nil {
		return a.Run(n.Host, arg)
	}
	var out Message
	select {
	case call := <-n.client.Go("Node.Run", Message{Action: a.name, Data: encode(arg)}, &out, nil).Done:
		err = call.Error
	case <-time.After(Patience):
		return result, fmt.Errorf("%s hung in %s", a.name, n.Name)
	}
	return decode[R](out.Data), cmp.Or(err, out.Err())
}

type childError struct {
	text      string
	sentinels []error
}

func (e childError) Error() string { return e.text }

func (e childError) Unwrap() []error { return e.sentinels }

// On is Try, and fails the test on an error.
func (a Action[A, R]) On(n *Node, arg A) R {
	n.T.Helper()
	result, err := a.Try(n, arg)
	require.NoError(n.T, err, "%s in %s", a.name, n.Name)
	return result
}

// Err is Try without the result.
func (a Action[A, R]) Err(n *Node, arg A) error {
	_, err := a.Try(n, arg)
	return err
}
