package cluster

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// BothOps is a write and then a read.
var BothOps = []xfer.Op{xfer.Write, xfer.Read}

// Route is one way through one backend.
type Route struct {
	Backend       string
	Local, Remote memreg.Kind
	Source        Source // of the remote memory
	Plaintext     bool
	InProcess     bool
}

func (r Route) String() string {
	parts := []string{r.Backend, fmt.Sprintf("%v-%v", r.Local, r.Remote)}
	if r.Source != Plain {
		parts = append(parts, []string{FromAlloc: "alloc", VMM: "vmm"}[r.Source])
	}
	if r.Plaintext {
		parts = append(parts, "plaintext")
	}
	if r.InProcess {
		parts = append(parts, "1proc")
	}
	return strings.Join(parts, ",")
}

// Config limits an agent to the route's backend.
func (r Route) Config() agent.Config {
	return agent.Config{Backends: []string{r.Backend}, Plaintext: r.Plaintext}
}

// Pair is an initiator in this process, and a target.
type Pair struct {
	*agent.Agent // the initiator's
	T            *testing.T
	Route        Route
	Us, Target   *Node
}

// NewPair starts two agents with the route's configuration, changed by tweaks.
func NewPair(t *testing.T, r Route, tweaks ...func(*agent.Config)) *Pair {
	t.Helper()
	config := r.Config()
	for _, tweak := range tweaks {
		tweak(&config)
	}
	return Join(t, r, NewNode(t, "initiator", Setup{Config: config}), NewNode(t, "target", Setup{Config: config, Child: !r.InProcess}))
}

// Join makes a pair of two nodes, of which us must be in this process.
func Join(t *testing.T, r Route, us, target *Node) *Pair {
	p := &Pair{Agent: us.Host.Agent, T: t, Route: r, Us: us, Target: target}
	p.Refresh()
	return p
}

// In is the pair for a subtest.
func (p *Pair) In(t *testing.T) *Pair {
	sub := *p
	sub.T, p.Us.T, p.Target.T = t, t, t
	t.Cleanup(func() { p.Us.T, p.Target.T = p.T, p.T })
	return &sub
}

// Refresh loads the target's current metadata.
func (p *Pair) Refresh() {
	p.T.Helper()
	if p.Target.Name != p.Us.Name {
		require.Equal(p.T, p.Target.Name, LoadMD.On(p.Us, GetMD.On(p.Target, none{})))
	}
}

// Buffers returns registered memory of the route's kinds on each side.
func (p *Pair) Buffers(size uint64) (local, remote *Buffer) {
	p.T.Helper()
	local = Registered(p.Us, AllocArgs{Kind: p.Route.Local, Size: size})
	remote = Registered(p.Target, AllocArgs{Kind: p.Route.Remote, Size: size, Source: p.Route.Source})
	p.Refresh()
	return local, remote
}

// Create makes a request to the node that owns remote.
func (p *Pair) Create(op xfer.Op, local, remote *Buffer, spans []Span, opts ...xfer.Option) *agent.Request {
	p.T.Helper()
	l, r := Lists(local, remote, spans)
	req, err := p.CreateXferReq(op, l, r, remote.Node.Name, opts...)
	require.NoError(p.T, err)
	return req
}

// Post requires the posting to succeed, and does not wait.
func (p *Pair) Post(req *agent.Request, opts ...xfer.Option) *agent.Request {
	p.T.Helper()
	require.NoError(p.T, p.PostXferReq(req, opts...))
	return req
}

// Outcome posts and waits.
func (p *Pair) Outcome(req *agent.Request, opts ...xfer.Option) error {
	if err := p.PostXferReq(req, opts...); err != nil {
		return err
	}
	return Within(Patience, req.Wait)
}

// Run posts, waits, and requires success.
func (p *Pair) Run(req *agent.Request, opts ...xfer.Option) *agent.Request {
	p.T.Helper()
	require.NoError(p.T, p.Outcome(req, opts...))
	return req
}

// Move carries out a transfer and checks its bytes and its backend.
func (p *Pair) Move(op xfer.Op, local, remote *Buffer, spans []Span) xfer.Path {
	p.T.Helper()
	req := p.Run(p.Create(op, local, remote, spans))
	RequireMoved(op, local, remote, spans)
	path := req.Path()
	if p.Route.Backend != "" {
		require.Equal(p.T, p.Route.Backend, path.Backend, path)
	}
	if path.Backend == "ucx" {
		require.Contains(p.T, path.Mechanism, "over "+UCXTransport)
	}
	require.NoError(p.T, p.ReleaseXferReq(req))
	return path
}

// AwaitEvent skips events of other kinds.
func (p *Pair) AwaitEvent(kind xfer.EventKind) xfer.Event {
	p.T.Helper()
	for ctx := Deadline(p.T); ; {
		event, err := p.WaitEvent(ctx)
		require.NoError(p.T, err)
		if event.Kind == kind {
			return event
		}
	}
}
