package proto

import (
	"encoding/hex"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/metadata"
)

var add = flag.Bool("add", false, "write the golden files that are missing; one that exists is never changed")

// sample is a request and a reply of one method.
type sample struct {
	name           string
	request, reply *Message
	// These decode a message's body, and return what that encodes to.
	openRequest, openReply func(*Message) ([]byte, error)
}

func sampleOf[Request, Reply any](name string, m Method[Request, Reply], request Request, reply Reply) sample {
	s := sample{name: name, request: m.Request(&request)}
	s.reply = m.Serve(s.request, func(*Request) (*Reply, error) { return &reply, nil })
	s.request.Token, s.request.Clock, s.reply.Clock = &link.Token{1, 31: 2}, Clock{Now: 1 << 40, Fence: 300}, Clock{Now: 7}
	s.openRequest = func(message *Message) (body []byte, err error) {
		_, err = m.Result(m.Serve(message, func(r *Request) (*Reply, error) {
			body = wire.Marshal(r)
			return &reply, nil
		}))
		return body, err
	}
	s.openReply = func(message *Message) ([]byte, error) {
		body, err := m.Result(message)
		return wire.Marshal(body), err
	}
	return s
}

func hello(name string, number uint64) Hello {
	card := metadata.Card{Name: name, Incarnation: [32]byte{3, 31: 4}, Started: 1 << 60, Host: "host", Process: "process", Backends: []string{"shm", "tcp"}}
	return Hello{Card: card, Timeout: 10 * time.Second, Features: []string{Plaintext}, Number: number, Mailbox: 1 << 63}
}

var samples = []sample{
	sampleOf("open_link", OpenLink, hello("caller", 1), hello("callee", 2)),
	sampleOf("open_lane", OpenLane, Lane{Link: 2, Backend: "tcp", Spec: []byte("asked")}, Lane{Spec: []byte("given")}),
	sampleOf("ping", Ping, None{}, None{}),
	sampleOf("lease", Lease, LeaseRequest{Backend: "shm", Gens: []uint64{1, 1 << 33, 0}, Parts: []uint32{0, 1, 2}},
		LeaseReply{Grants: []Grant{{Data: []byte("key"), HasFile: true}, {Stale: true}, {Refusal: "no"}}}),
	sampleOf("revoke", Revoke, Revocation{Gens: []uint64{1, 300}, LiveAt: 301}, None{}),
	sampleOf("fence", Fence, None{}, None{}),
	sampleOf("open_file", OpenFile, Name{"file"}, None{}),
	sampleOf("fetch_metadata", FetchMetadata, None{}, Blob{[]byte("blob")}),
	sampleOf("load_metadata", LoadMetadata, Blob{[]byte("blob")}, None{}),
	sampleOf("forget_metadata", ForgetMetadata, Name{"agent"}, None{}),
}

// golden checks that m encodes to the bytes of a file and decodes from them. It returns the decoded message.
func golden(t *testing.T, name string, m *Message) *Message {
	path, encoded := filepath.Join("testdata", "v3", name+".hex"), hex.EncodeToString(m.Encode())
	if _, err := os.Stat(path); err != nil && *add {
		require.NoError(t, os.WriteFile(path, []byte(encoded+"\n"), 0o644))
	}
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, strings.TrimSpace(string(text)), encoded, name)
	data, err := hex.DecodeString(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	decoded, err := Decode(data)
	require.NoError(t, err, name)
	assert.Equal(t, m, decoded, name)
	return decoded
}

func (s sample) requireBodies(t *testing.T, request, reply *Message) {
	body, err := s.openRequest(request)
	require.NoError(t, err, s.name)
	require.EqualValues(t, s.request.Body, body, s.name)
	body, err = s.openReply(reply)
	require.NoError(t, err, s.name)
	require.EqualValues(t, s.reply.Body, body, s.name)
}

func TestGoldenMessages(t *testing.T) {
	for i, s := range samples {
		require.EqualValues(t, i+1, s.request.Method)
		s.requireBodies(t, golden(t, s.name+"_request", s.request), golden(t, s.name+"_reply", s.reply))
	}
	for name, want := range map[string]*Refusal{"failed": {Failed, "no"}, "unsupported": {Unsupported, "unsupported call 99"}, "crossed": {Crossed, "wait"}} {
		_, err := Ping.Result(golden(t, "refusal_"+name, Refuse(want)))
		assert.Equal(t, want, err)
	}
}

// extended gives a short msgpack map one more field, ahead of the others.
func extended(data []byte) []byte {
	field := wire.Marshal(map[string]any{"future": map[string]any{"list": []any{1, "two", []byte{3}, 4.5, nil}}})
	return append(append([]byte{data[0] + 1}, field[1:]...), data[1:]...)
}

func TestUnknownFieldsAreSkipped(t *testing.T) {
	fromTheFuture := func(m Message) *Message {
		m.Body = extended(m.Body)
		decoded, err := Decode(extended(m.Encode()))
		require.NoError(t, err)
		require.Equal(t, &m, decoded)
		return decoded
	}
	for _, s := range samples {
		s.requireBodies(t, fromTheFuture(*s.request), fromTheFuture(*s.reply))
	}
}

func TestAnUnknownCodeCountsAsFailed(t *testing.T) {
	_, err := Ping.Result(&Message{Code: 200, Refusal: "for a new reason"})
	assert.True(t, HasCode(err, Failed))
}

func TestAProtocol2GreetingIsToldToUpgrade(t *testing.T) {
	near, file, err := link.Pair()
	require.NoError(t, err)
	defer near.Drop()
	far, err := link.FileConn(file)
	link.CloseFiles(file)
	require.NoError(t, err)
	require.NoError(t, near.Send(wire.Marshal(map[string]any{"protocol": 2, "card": hello("old", 0).Card, "timeout": time.Second, "fence": 1, "link": 4})))

	_, err = Receive(t.Context(), far, MaxHandshake)
	assert.ErrorIs(t, err, ErrVersion)
	assert.ErrorContains(t, err, "protocols 2 and 3; upgrade the older")
	data, err := near.Receive(MaxHandshake)
	require.NoError(t, err)
	var reply map[string]any
	require.NoError(t, wire.Unmarshal(data, &reply))
	assert.EqualValues(t, Version, reply["protocol"])
	assert.Contains(t, reply["refusal"], "upgrade the older")
}

func FuzzDecode(f *testing.F) {
	for _, s := range samples {
		f.Add(s.request.Encode())
		f.Add(s.reply.Encode())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := Decode(data)
		if err != nil {
			m = &Message{Body: data}
		}
		for _, s := range samples {
			for _, open := range []func(*Message) ([]byte, error){s.openRequest, s.openReply} {
				if body, err := open(m); err == nil {
					again, err := open(&Message{Body: body})
					require.NoError(t, err)
					require.Equal(t, body, again)
				}
			}
		}
	})
}
