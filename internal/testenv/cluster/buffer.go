package cluster

import (
	"math/rand/v2"
	"sync/atomic"

	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Buffer is memory of a node, and what it was last filled with.
type Buffer struct {
	memreg.List
	Node *Node
	Seed uint64
}

var seeds atomic.Uint64

// NewBuffer is filled, and registered only if it comes from Alloc.
func NewBuffer(n *Node, args AllocArgs) *Buffer {
	n.T.Helper()
	b := &Buffer{List: Allocate.On(n, args), Node: n}
	b.Refill()
	return b
}

// Registered returns a buffer that is filled and registered.
func Registered(n *Node, args AllocArgs) *Buffer {
	n.T.Helper()
	b := NewBuffer(n, args)
	if args.Source != FromAlloc {
		Register.On(n, b.List)
	}
	return b
}

// Size is in bytes.
func (b *Buffer) Size() uint64 { return b.Descs[0].Len }

// Refill fills b with a pattern that no buffer has had before.
func (b *Buffer) Refill() {
	b.Node.T.Helper()
	b.Seed = seeds.Add(1)
	Fill.On(b.Node, ContentArgs{b.List, Content{Seed: b.Seed}})
}

// RequireUntouched checks that b holds what it was last filled with.
func (b *Buffer) RequireUntouched() {
	b.Node.T.Helper()
	Compare.On(b.Node, ContentArgs{b.List, Content{Seed: b.Seed}})
}

// RequireCopyOf checks that b holds the pattern of a seed.
func (b *Buffer) RequireCopyOf(seed uint64) {
	b.Node.T.Helper()
	Compare.On(b.Node, ContentArgs{b.List, Content{Seed: seed}})
}

// Span is one descriptor pair, as offsets.
type Span = struct{ Local, Remote, Len uint64 }

// Whole is one span over all of b.
func Whole(b *Buffer) []Span { return []Span{{0, 0, b.Size()}} }

// Lists turns spans into descriptors.
func Lists(local, remote *Buffer, spans []Span) (l, r memreg.List) {
	l.Kind, r.Kind = local.Kind, remote.Kind
	for _, s := range spans {
		l.Descs = append(l.Descs, local.Descs[0].Slice(s.Local, s.Len))
		r.Descs = append(r.Descs, remote.Descs[0].Slice(s.Remote, s.Len))
	}
	return l, r
}

// Scattered picks count slots of the given pitch at random on each side, and a
// span of length(i) in each. Lengths under the pitch leave guard bytes, and move off alignment.
func Scattered(seed uint64, size, pitch uint64, count int, length func(*rand.Rand) uint64) (spans []Span) {
	rng := rand.New(rand.NewPCG(seed, pitch))
	local, remote := rng.Perm(int(size/pitch)), rng.Perm(int(size/pitch))
	for i := range count {
		n := length(rng)
		spans = append(spans, Span{uint64(local[i])*pitch + rng.Uint64N(pitch-n+1), uint64(remote[i])*pitch + rng.Uint64N(pitch-n+1), n})
	}
	return spans
}

// Fixed gives every span of Scattered n bytes.
func Fixed(n uint64) func(*rand.Rand) uint64 { return func(*rand.Rand) uint64 { return n } }

// UpTo gives each span of Scattered from 0 to n bytes.
func UpTo(n uint64) func(*rand.Rand) uint64 {
	return func(rng *rand.Rand) uint64 { return rng.Uint64N(n + 1) }
}

// RequireMoved checks that exactly the spans changed, and then refills the destination.
func RequireMoved(op xfer.Op, local, remote *Buffer, spans []Span) {
	local.Node.T.Helper()
	from, to := local, remote
	if op == xfer.Read {
		from, to = to, from
	}
	want := Content{Seed: to.Seed, From: from.Seed}
	for _, s := range spans {
		if op == xfer.Read {
			s.Local, s.Remote = s.Remote, s.Local
		}
		want.Moves = append(want.Moves, rawmem.Move{To: s.Remote, From: s.Local, Len: s.Len})
	}
	Compare.On(to.Node, ContentArgs{to.List, want})
	to.Refill()
}

// Repeated is a long request over little memory.
func Repeated(b *Buffer, times int) (spans []Span) {
	for range times {
		spans = append(spans, Whole(b)...)
	}
	return spans
}

// Long lasts until it is cancelled, on any route.
func Long(b *Buffer) []Span {
	if Fake == nil && b.Kind == memreg.VRAM {
		return Repeated(b, int(8<<40/b.Size()))
	}
	return Repeated(b, int(1<<38/b.Size()))
}

// AwaitChange returns once a transfer has begun to change b.
func AwaitChange(b *Buffer) {
	b.Node.T.Helper()
	Eventually(b.Node.T, "the transfer to begin", func() bool {
		return Compare.Err(b.Node, ContentArgs{b.Slice(0, 4096), Content{Seed: b.Seed}}) != nil
	})
}
