package tests

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

const (
	dram = memreg.DRAM
	vram = memreg.VRAM
)

var bothOps = []xfer.Op{xfer.Write, xfer.Read}

// route is one way through one backend.
type route struct {
	backend       string
	local, remote memreg.Kind
	source        source // of the remote memory
	plaintext     bool
	inProcess     bool
}

func (r route) String() string {
	parts := []string{r.backend, fmt.Sprintf("%v-%v", r.local, r.remote)}
	if r.source != plain {
		parts = append(parts, []string{fromAlloc: "alloc", vmm: "vmm"}[r.source])
	}
	if r.plaintext {
		parts = append(parts, "plaintext")
	}
	if r.inProcess {
		parts = append(parts, "1proc")
	}
	return strings.Join(parts, ",")
}

func (r route) config() agent.Config {
	return agent.Config{Backends: []string{r.backend}, Plaintext: r.plaintext}
}

// fallsBack reports whether the route is slower than its hardware would allow: RDMA cannot reach a fake GPU.
func (r route) fallsBack() bool {
	return r.backend == "ucx" && onVerbs && fake != nil && (r.local == vram || r.remote == vram)
}

// interruptible avoids reads over UCX's TCP, where UCX 1.22 aborts the owner's
// process if the reader vanishes. make test-rdma has those reads over verbs.
func (r route) interruptible(op xfer.Op) xfer.Op {
	if r.backend == "ucx" && !onVerbs {
		return xfer.Write
	}
	return op
}

// routes lists every backend with every kind of memory that it moves, in two processes and in one.
func routes() (all []route) {
	for _, r := range []route{
		{backend: "shm"},
		{backend: "shm", source: fromAlloc},
		{backend: "shm", local: vram, remote: vram},
		{backend: "nvlink", local: vram, remote: vram},
		{backend: "nvlink", local: vram, remote: vram, source: vmm},
		{backend: "nvlink", remote: vram},
		{backend: "nvlink", local: vram},
		{backend: "nvlink", local: vram, source: fromAlloc},
		{backend: "ucx"},
		{backend: "ucx", local: vram, remote: vram},
		{backend: "ucx", remote: vram},
		{backend: "tcp"},
		{backend: "tcp", plaintext: true},
		{backend: "tcp", local: vram, remote: vram},
		{backend: "tcp", local: vram, plaintext: true},
		{backend: "tcp", remote: vram, plaintext: true},
	} {
		all = append(all, r)
		r.inProcess = true
		all = append(all, r)
	}
	return all
}

// faultRoutes has one route for each mechanism, all between two processes.
func faultRoutes() []route {
	return slices.DeleteFunc(routes(), func(r route) bool {
		return r.inProcess || r.source == vmm || r.backend != "nvlink" && (r.local == vram || r.remote == vram)
	})
}

func eachRoute(t *testing.T, routes []route, test func(*testing.T, route)) {
	for _, r := range routes {
		t.Run(r.String(), func(t *testing.T) {
			if r.backend == "ucx" {
				needUCX(t)
			}
			test(t, r)
		})
	}
}

// pair is an initiator in this process, and a target.
type pair struct {
	*agent.Agent // the initiator's
	t            *testing.T
	route        route
	us, target   *node
}

func newPair(t *testing.T, r route, tweaks ...func(*agent.Config)) *pair {
	t.Helper()
	config := r.config()
	for _, tweak := range tweaks {
		tweak(&config)
	}
	return join(t, r, newNode(t, "initiator", setup{Config: config}), newNode(t, "target", setup{Config: config, child: !r.inProcess}))
}

func join(t *testing.T, r route, us, target *node) *pair {
	p := &pair{Agent: us.host.Agent, t: t, route: r, us: us, target: target}
	p.refresh()
	return p
}

func withTimeout(d time.Duration) func(*agent.Config) {
	return func(c *agent.Config) { c.Timeout = d }
}

func allBackends(c *agent.Config) { c.Backends = nil }

// in is the pair for a subtest.
func (p *pair) in(t *testing.T) *pair {
	sub := *p
	sub.t, p.us.t, p.target.t = t, t, t
	t.Cleanup(func() { p.us.t, p.target.t = p.t, p.t })
	return &sub
}

func (p *pair) refresh() {
	p.t.Helper()
	require.Equal(p.t, p.target.name, loadMD.on(p.us, getMD.on(p.target, none{})))
}

// buffer is memory of a node, and what it was last filled with.
type buffer struct {
	memreg.List
	node *node
	seed uint64
}

var seeds atomic.Uint64

// newBuffer is filled, and registered only if it comes from Alloc.
func newBuffer(n *node, args allocArgs) *buffer {
	n.t.Helper()
	b := &buffer{List: allocate.on(n, args), node: n}
	b.refill()
	return b
}

func registered(n *node, args allocArgs) *buffer {
	n.t.Helper()
	b := newBuffer(n, args)
	if args.Source != fromAlloc {
		register.on(n, b.List)
	}
	return b
}

// buffers returns registered memory of the route's kinds on each side.
func (p *pair) buffers(size uint64) (local, remote *buffer) {
	p.t.Helper()
	local = registered(p.us, allocArgs{Kind: p.route.local, Size: size})
	remote = registered(p.target, allocArgs{Kind: p.route.remote, Size: size, Source: p.route.source})
	p.refresh()
	return local, remote
}

func (b *buffer) size() uint64 { return b.Descs[0].Len }

func (b *buffer) refill() {
	b.node.t.Helper()
	b.seed = seeds.Add(1)
	fill.on(b.node, contentArgs{b.List, content{Seed: b.seed}})
}

func (b *buffer) requireUntouched() {
	b.node.t.Helper()
	compare.on(b.node, contentArgs{b.List, content{Seed: b.seed}})
}

func (b *buffer) requireCopyOf(seed uint64) {
	b.node.t.Helper()
	compare.on(b.node, contentArgs{b.List, content{Seed: seed}})
}

// span is one descriptor pair, as offsets.
type span struct{ local, remote, n uint64 }

func whole(b *buffer) []span { return []span{{0, 0, b.size()}} }

func lists(local, remote *buffer, spans []span) (l, r memreg.List) {
	l.Kind, r.Kind = local.Kind, remote.Kind
	for _, s := range spans {
		l.Descs = append(l.Descs, local.Descs[0].Slice(s.local, s.n))
		r.Descs = append(r.Descs, remote.Descs[0].Slice(s.remote, s.n))
	}
	return l, r
}

// scattered picks count slots of the given pitch at random on each side, and a
// span of length(i) in each. Lengths under the pitch leave guard bytes, and move off alignment.
func scattered(seed uint64, size, pitch uint64, count int, length func(*rand.Rand) uint64) (spans []span) {
	rng := rand.New(rand.NewPCG(seed, pitch))
	local, remote := rng.Perm(int(size/pitch)), rng.Perm(int(size/pitch))
	for i := range count {
		n := length(rng)
		spans = append(spans, span{uint64(local[i])*pitch + rng.Uint64N(pitch-n+1), uint64(remote[i])*pitch + rng.Uint64N(pitch-n+1), n})
	}
	return spans
}

func fixed(n uint64) func(*rand.Rand) uint64 { return func(*rand.Rand) uint64 { return n } }
func upTo(n uint64) func(*rand.Rand) uint64 {
	return func(rng *rand.Rand) uint64 { return rng.Uint64N(n + 1) }
}

func (p *pair) create(op xfer.Op, local, remote *buffer, spans []span, opts ...xfer.Option) *agent.Request {
	p.t.Helper()
	l, r := lists(local, remote, spans)
	req, err := p.CreateXferReq(op, l, r, remote.node.name, opts...)
	require.NoError(p.t, err)
	return req
}

func (p *pair) post(req *agent.Request, opts ...xfer.Option) *agent.Request {
	p.t.Helper()
	require.NoError(p.t, p.PostXferReq(req, opts...))
	return req
}

// outcome posts and waits.
func (p *pair) outcome(req *agent.Request, opts ...xfer.Option) error {
	if err := p.PostXferReq(req, opts...); err != nil {
		return err
	}
	return within(patience, req.Wait)
}

func (p *pair) run(req *agent.Request, opts ...xfer.Option) *agent.Request {
	p.t.Helper()
	require.NoError(p.t, p.outcome(req, opts...))
	return req
}

// move carries out a transfer and checks its bytes and its backend.
func (p *pair) move(op xfer.Op, local, remote *buffer, spans []span) xfer.Path {
	p.t.Helper()
	req := p.run(p.create(op, local, remote, spans))
	requireMoved(op, local, remote, spans)
	path := req.Path()
	if p.route.backend != "" {
		require.Equal(p.t, p.route.backend, path.Backend, path)
	}
	if path.Backend == "ucx" {
		require.Contains(p.t, path.Mechanism, "over "+ucxTransport)
	}
	require.NoError(p.t, p.ReleaseXferReq(req))
	return path
}

// requireMoved checks that exactly the spans changed, and then refills the destination.
func requireMoved(op xfer.Op, local, remote *buffer, spans []span) {
	local.node.t.Helper()
	from, to := local, remote
	if op == xfer.Read {
		from, to = to, from
	}
	want := content{Seed: to.seed, From: from.seed}
	for _, s := range spans {
		if op == xfer.Read {
			s.local, s.remote = s.remote, s.local
		}
		want.Moves = append(want.Moves, rawmem.Move{To: s.remote, From: s.local, Len: s.n})
	}
	compare.on(to.node, contentArgs{to.List, want})
	to.refill()
}

// requireTyped checks that err is an *xfer.Error that wraps sentinel and mentions the words.
func requireTyped(t testing.TB, err, sentinel error, words ...string) {
	t.Helper()
	require.ErrorIs(t, err, sentinel)
	if _, fromChild := err.(childError); !fromChild { //nolint:errorlint // returned bare
		var typed *xfer.Error
		require.ErrorAs(t, err, &typed)
	}
	for _, word := range words {
		require.ErrorContains(t, err, word)
	}
}

func eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for start := time.Now(); !condition(); time.Sleep(2 * time.Millisecond) {
		require.Less(t, time.Since(start), patience, "waiting for %s", what)
	}
}

// awaitEvent skips events of other kinds.
func (p *pair) awaitEvent(kind xfer.EventKind) xfer.Event {
	p.t.Helper()
	for ctx := deadline(p.t); ; {
		event, err := p.WaitEvent(ctx)
		require.NoError(p.t, err)
		if event.Kind == kind {
			return event
		}
	}
}
