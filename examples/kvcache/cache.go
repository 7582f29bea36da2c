package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Llama-3-8B in bfloat16, with 16 tokens to a page.
const (
	layers     = 32
	planes     = 2 * layers // keys and values
	heads      = 8
	headBytes  = 128 * 2
	pageTokens = 16
)

// layout is one worker's cache. Each tensor-parallel rank has a buffer of its
// own, laid out as [plane][page][token][head].
type layout struct {
	TP    int
	Pages int   // in the pool
	Used  []int // the prompt's, in order
}

// newLayout scatters a prompt over a pool, as a server that has run for a while would.
func newLayout(tp, tokens int) layout {
	used := (tokens + pageTokens - 1) / pageTokens
	pages := used + used/4 + 1
	return layout{tp, pages, rand.Perm(pages)[:used]}
}

func (l layout) tokenBytes() uint64 { return uint64(heads / l.TP * headBytes) }
func (l layout) pageBytes() uint64  { return pageTokens * l.tokenBytes() }
func (l layout) planeBytes() uint64 { return uint64(l.Pages) * l.pageBytes() }

// blocks describes a cache for an exchange with a worker of another size. A block
// is what one rank sends to one other: a whole page if the sizes are equal, and
// otherwise some heads of one token. There is one run for each such group of heads.
func (l layout) blocks(ranks memreg.List, otherTP int) memreg.Runs {
	groups := max(l.TP, otherTP)
	perRank, slice := groups/l.TP, uint64(heads/groups*headBytes)
	runs := memreg.Runs{Kind: ranks.Kind}
	for group := range groups {
		rank := ranks.Descs[group/perRank]
		run := memreg.Run{Addr: rank.Addr + uint64(group%perRank)*slice, Len: slice, Device: rank.Device, Stride: l.tokenBytes()}
		if l.TP == otherTP {
			run.Len, run.Stride = l.pageBytes(), l.pageBytes()
		}
		run.Count = rank.Len / run.Stride
		runs.Runs = append(runs.Runs, run)
	}
	return runs
}

// indices lists the prompt's blocks for some layers, in the same order on both workers.
func (l layout) indices(otherTP, firstLayer, endLayer int) (indices []int) {
	perPage := pageTokens
	if l.TP == otherTP {
		perPage = 1
	}
	for group := range max(l.TP, otherTP) {
		for plane := 2 * firstLayer; plane < 2*endLayer; plane++ {
			for _, page := range l.Used {
				for i := range perPage {
					indices = append(indices, ((group*planes+plane)*l.Pages+page)*perPage+i)
				}
			}
		}
	}
	return indices
}

// cache is a layout and its memory.
type cache struct {
	layout
	agent *agent.Agent
	ranks memreg.List
	// A plane passes through host memory to be computed or checked.
	plane     []byte
	planeList memreg.List
}

func newCache(a *agent.Agent, l layout) *cache {
	c := &cache{layout: l, agent: a, ranks: memreg.List{Kind: memreg.VRAM}, plane: make([]byte, l.planeBytes())}
	for len(c.ranks.Descs) < l.TP {
		buf, err := a.Alloc(c.ranks.Kind, planes*l.planeBytes(), agent.WithLabel("kv"))
		if errors.Is(err, xfer.ErrNotSupported) && c.ranks.Kind == memreg.VRAM {
			c.ranks.Kind = memreg.DRAM // there is no GPU
			continue
		}
		check(err)
		c.ranks.Descs = append(c.ranks.Descs, buf.Descs[0])
	}
	c.planeList = must(a.RegisterBytes(c.plane))
	return c
}

// exchange copies c.plane to or from one plane of one rank.
func (c *cache) exchange(ctx context.Context, op xfer.Op, rank, plane int) {
	part := memreg.List{Kind: c.ranks.Kind, Descs: c.ranks.Descs[rank:]}.Slice(uint64(plane)*c.planeBytes(), c.planeBytes())
	req := must(c.agent.CreateXferReq(op, c.planeList, part, c.agent.Name()))
	check(c.agent.PostXferReq(req))
	check(req.Wait(ctx))
	check(c.agent.ReleaseXferReq(req))
}

// model writes what the model would have computed for one page of the prompt.
func (c *cache) model(dst []byte, rank, plane, page int) {
	for token := range pageTokens {
		first := uint64((plane<<24+page*pageTokens+token)*heads+rank*heads/c.TP) * headBytes
		for at := uint64(0); at < c.tokenBytes(); at, dst = at+8, dst[8:] {
			binary.LittleEndian.PutUint64(dst, (first+at+1)*0x9e3779b97f4a7c15)
		}
	}
}

func (c *cache) page(i int) []byte { return c.plane[uint64(i)*c.pageBytes():][:c.pageBytes()] }

// compute fills in one layer of the prompt.
func (c *cache) compute(ctx context.Context, layer int) {
	for rank := range c.TP {
		for plane := 2 * layer; plane < 2*layer+2; plane++ {
			for i, page := range c.Used {
				c.model(c.page(page), rank, plane, i)
			}
			c.exchange(ctx, xfer.Write, rank, plane)
		}
	}
}

// verify checks one layer of the prompt.
func (c *cache) verify(ctx context.Context, layer int) {
	want := make([]byte, c.pageBytes())
	for rank := range c.TP {
		for plane := 2 * layer; plane < 2*layer+2; plane++ {
			c.exchange(ctx, xfer.Read, rank, plane)
			for i, page := range c.Used {
				if c.model(want, rank, plane, i); !bytes.Equal(c.page(page), want) {
					log.Fatalf("layer %d, rank %d: page %d of the prompt is wrong", layer, rank, i)
				}
			}
		}
	}
}

// prepare returns a function that makes the request for some layers.
func (c *cache) prepare(op xfer.Op, peer string, theirs layout) func(firstLayer, endLayer int, notif string) *agent.Request {
	a := c.agent
	local := must(a.PrepStridedDlist(agent.Local, c.blocks(c.ranks, theirs.TP)))
	remote := must(a.PrepStridedDlist(peer, theirs.blocks(must(a.RemoteList(peer, "kv")), c.TP)))
	return func(first, end int, notif string) *agent.Request {
		return must(a.MakeXferReq(op, local, c.indices(theirs.TP, first, end), remote, theirs.indices(c.TP, first, end),
			xfer.WithNotif([]byte(notif))))
	}
}

// summary describes finished requests.
func summary(a *agent.Agent, requests ...*agent.Request) string {
	var sum xfer.Telemetry
	for _, req := range requests {
		t := must(a.GetXferTelemetry(req))
		sum.Bytes, sum.Descs, sum.Duration = sum.Bytes+t.Bytes, sum.Descs+t.Descs, sum.Duration+t.Duration
	}
	return fmt.Sprintf("%d blocks, %d MiB, in %v (%.1f GB/s) by %v", sum.Descs, sum.Bytes>>20,
		sum.Duration.Round(time.Microsecond), float64(sum.Bytes)/float64(sum.Duration), requests[0].Path())
}
