// Package proto defines the requests that agents make of each other, and their replies.
//
// Every one is a Message: a msgpack map, whose body is the method's own. It travels
// either in a frame of a control link or, behind its length, as the first thing
// on a connection. Notifications and the chunks on lanes have binary formats, in
// packages mail and relay. testdata holds each message as a release sent it.
//
// Version changes only if old and new agents can no longer talk. Otherwise a
// fleet upgrades one agent at a time: a new field is skipped by those who do not
// know it, a new method gets Unsupported, and a new behaviour is a Feature that
// both sides must list.
package proto

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/wire"
)

// Version numbers the protocol.
const Version = 3

// Message is a request or a reply.
type Message struct {
	// Protocol and Refusal keep these names in every version, so that a mismatch can be reported.
	Protocol int    `msgpack:"protocol"`
	Refusal  string `msgpack:"refusal,omitempty"`
	Code     Code   `msgpack:"code,omitempty"`

	Method uint8 `msgpack:"method,omitempty"`
	// Token is the callee's, on a link. The side that did not dial has not shown it yet.
	Token *link.Token        `msgpack:"token,omitempty"`
	Clock Clock              `msgpack:"clock"`
	Body  msgpack.RawMessage `msgpack:"body,omitempty"`

	// Files go only over a link on one host. Whoever is given the message owns them.
	Files []*os.File `msgpack:"-"`
}

// Clock is the sender's time, and that of its latest fence against the receiver's name or 0.
type Clock struct {
	Now   backend.Stamp `msgpack:"now,omitempty"`
	Fence backend.Stamp `msgpack:"fence,omitempty"`
}

// Code says why a request was refused.
type Code uint8

// An unknown code counts as Failed.
const (
	Failed      Code = iota
	Unsupported      // the callee does not know the method
	Crossed          // the callee is making the link itself
)

// Refusal is the error for a request that the callee turned down.
type Refusal struct {
	Code Code
	Text string
}

func (r *Refusal) Error() string { return "the peer refused: " + r.Text }

// HasCode reports whether err is a Refusal with that code.
func HasCode(err error, code Code) bool {
	r, ok := errors.AsType[*Refusal](err)
	return ok && r.Code == code
}

// ErrVersion means that the other side speaks another protocol.
var ErrVersion = errors.New("the two agents run releases that cannot talk to each other")

// Encode returns m's bytes.
func (m *Message) Encode() []byte {
	m.Protocol = Version
	return wire.Marshal(m)
}

// Decode parses untrusted bytes.
func Decode(data []byte) (*Message, error) {
	m := new(Message)
	if err := wire.Unmarshal(data, m); err != nil {
		return nil, err
	} else if m.Protocol != Version {
		return nil, fmt.Errorf("%w: protocols %d and %d; upgrade the older", ErrVersion, m.Protocol, Version)
	}
	return m, nil
}

// Refuse returns the reply to a request that failed with err.
func Refuse(err error) *Message {
	if r, ok := err.(*Refusal); ok { //nolint:errorlint // one that is wrapped came from a third agent
		return &Message{Code: r.Code, Refusal: r.Text}
	}
	return &Message{Refusal: Reason(err)}
}

// Reason is err's text, which is never empty: that would read as success.
func Reason(err error) string { return cmp.Or(err.Error(), "no reason was given") }

// RefuseUnknown returns the reply to a request whose method the callee does not know.
func RefuseUnknown(request *Message) *Message {
	return &Message{Code: Unsupported, Refusal: fmt.Sprintf("unsupported call %d", request.Method)}
}

// Method is one kind of request, with the types of its body and its reply's.
type Method[Request, Reply any] struct{ ID uint8 }

// Request makes a request.
func (m Method[Request, Reply]) Request(body *Request) *Message {
	return &Message{Method: m.ID, Body: wire.Marshal(body)}
}

// Result opens a reply. A refusal is returned as a *Refusal.
func (Method[Request, Reply]) Result(reply *Message) (*Reply, error) {
	if reply.Refusal != "" {
		refusal := &Refusal{reply.Code, reply.Refusal}
		if refusal.Code > Crossed {
			refusal.Code = Failed
		}
		return nil, refusal
	}
	body := new(Reply)
	return body, wire.Unmarshal(reply.Body, body)
}

// Serve has handle answer a request.
func (Method[Request, Reply]) Serve(request *Message, handle func(*Request) (*Reply, error)) *Message {
	body := new(Request)
	if err := wire.Unmarshal(request.Body, body); err != nil {
		return Refuse(fmt.Errorf("a malformed request: %w", err))
	}
	reply, err := handle(body)
	if err != nil {
		return Refuse(err)
	}
	return &Message{Body: wire.Marshal(reply)}
}

// MaxHandshake is the limit on a first message that holds no metadata.
const MaxHandshake = 64 << 10

// Exchange sends the first message on a connection, and returns the reply. It closes c if it fails.
func Exchange(ctx context.Context, c *link.Conn, request *Message, limit uint32) (reply *Message, err error) {
	err = c.During(ctx, func() error {
		if err := c.Send(request.Encode()); err != nil {
			return err
		}
		reply, err = receive(c, limit)
		return err
	})
	return reply, err
}

// Receive reads the first message on a connection. If it fails it tells the caller why, and closes c.
func Receive(ctx context.Context, c *link.Conn, limit uint32) (request *Message, err error) {
	err = c.During(ctx, func() error {
		if request, err = receive(c, limit); errors.Is(err, ErrVersion) {
			_ = c.Send(Refuse(err).Encode()) // the connection ends either way
		}
		return err
	})
	return request, err
}

// Answer replies to the first message on a connection. It closes c if that fails, or the reply is a refusal.
func Answer(ctx context.Context, c *link.Conn, reply *Message) (accepted bool) {
	if c.During(ctx, func() error { return c.Send(reply.Encode()) }) == nil && reply.Refusal == "" {
		return true
	}
	c.Drop()
	return false
}

func receive(c *link.Conn, limit uint32) (*Message, error) {
	data, err := c.Receive(limit)
	if err != nil {
		return nil, err
	}
	return Decode(data)
}
