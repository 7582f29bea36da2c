package group

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/backend/ucx"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// fake is nil on a real GPU.
var fake *cudafake.Driver

func TestMain(m *testing.M) {
	testenv.Loopback()
	check(os.Setenv("FERRY_SECRET", "a secret for these tests"))
	fake = cudafake.Choose()
	m.Run()
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func freeAddr() string {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	defer l.Close()
	return l.Addr().String()
}

func together(n int, f func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

// run makes a group, and calls f in each member.
func run(t *testing.T, size int, config agent.Config, f func(*Group)) {
	groups, addr := make([]*Group, size), "127.0.0.1:0" // fuzzing processes would race for a port chosen ahead
	if size > 1 {
		addr = freeAddr()
	}
	together(size, func(rank int) {
		groups[rank] = must(Join(t.Context(), Config{Rank: rank, Size: size, Addr: addr, Agent: config}))
		f(groups[rank])
	})
	together(size, func(rank int) { assert.NoError(t, groups[rank].Close()) })
}

func filled(g *Group, kind memreg.Kind, n, seed uint64) memreg.List {
	list := must(g.Agent().Alloc(kind, n+1)).Slice(0, n)
	check(rawmem.Fill(kind, list.Descs[0], rawmem.Pattern(seed)))
	return list
}

func holds(list memreg.List, seed uint64) error {
	return rawmem.Check(list.Kind, list.Descs[0], rawmem.Pattern(seed))
}

func blames(t *testing.T, err error, rank int, sentinel error, words string) {
	t.Helper()
	var typed *RankError
	if assert.ErrorAs(t, err, &typed) {
		assert.Equal(t, rank, typed.Rank, err)
		assert.ErrorIs(t, err, sentinel)
		assert.ErrorContains(t, err, words)
	}
}

func TestOperationsPostedInAnyOrder(t *testing.T) {
	for _, backend := range []string{"", "shm", "ucx", "tcp"} {
		for _, kind := range []memreg.Kind{memreg.DRAM, memreg.VRAM} {
			t.Run(backend+","+kind.String(), func(t *testing.T) {
				var config agent.Config
				if backend != "" {
					config.Backends = []string{backend}
				}
				if _, err := ucx.Version(); backend == "ucx" {
					testenv.Need(t, "UCX, which make test fetches", err)
				}
				run(t, 3, config, func(g *Group) { exchangeShuffled(t, g, kind) })
			})
		}
	}
}

// exchangeShuffled has three messages for each rank and tag, which only their order tells apart.
func exchangeShuffled(t *testing.T, g *Group, kind memreg.Kind) {
	rng := rand.New(rand.NewPCG(uint64(g.Rank()), 0))
	seed := func(from, to, tag, nth int) uint64 { return uint64(from*1000 + to*100 + tag*10 + nth) }
	var ops []*Op
	var checks []func() error
	var posted [3 * 2 * 2]int
	for _, i := range rng.Perm(3 * len(posted)) {
		i %= len(posted)
		rank, tag, nth := i/4, i%2, posted[i]
		size := []uint64{0, 4097, 300_001}[(nth+tag)%3]
		if posted[i]++; i/2%2 == 0 {
			ops = append(ops, g.Send(rank, tag, filled(g, kind, size, seed(g.Rank(), rank, tag, nth))))
		} else {
			into := filled(g, memreg.Kind(nth)%(kind+1), size, 9999)
			ops = append(ops, g.Recv(rank, tag, into))
			checks = append(checks, func() error { return holds(into, seed(rank, g.Rank(), tag, nth)) })
		}
	}
	if g.Rank() == 0 { // nobody has to wait for it to advance
		for _, op := range ops {
			<-op.Done()
		}
	}
	assert.NoError(t, Wait(t.Context(), ops...))
	for _, check := range checks {
		assert.NoError(t, check())
	}
}

func TestLayoutsMayDiffer(t *testing.T) {
	const blocks = 60_000 // as a scattered list, more than one notification holds
	run(t, 2, agent.Config{}, func(g *Group) {
		memory := make([]byte, 8*blocks)
		base := must(g.Agent().RegisterBytes(memory)).Descs[0]
		if g.Rank() == 0 {
			rawmem.Pattern(1)(memory, 0)
			face := memreg.Runs{Runs: []memreg.Run{{Addr: base.Addr, Len: 6, Stride: 8, Count: blocks / 2}}}
			assert.NoError(t, g.SendStrided(1, 5, face).Wait(t.Context()))
			stats := g.Agent().Stats()
			assert.EqualValues(t, 1, stats[len(stats)-1].Requests)
			return
		}
		var into memreg.List
		want, source := make([]byte, len(memory)), make([]byte, len(memory))
		rawmem.Pattern(1)(source, 0)
		for i, slot := range rand.New(rand.NewPCG(1, 1)).Perm(blocks) {
			into.Descs = append(into.Descs, base.Slice(8*uint64(slot), 3))
			copy(want[8*slot:][:3], source[i/2*8+i%2*3:])
		}
		assert.NoError(t, g.Recv(0, 5, into).Wait(t.Context()))
		assert.True(t, bytes.Equal(want, memory))
	})
}

func TestMemoryMayComeAndGo(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		run(t, 2, agent.Config{Backends: []string{backend}}, func(g *Group) {
			memory := make([]byte, 100_000)
			for round := range uint64(20) {
				list := must(g.Agent().RegisterBytes(memory))
				if g.Rank() == 0 {
					rawmem.Pattern(round)(memory, 0)
				}
				assert.NoError(t, errors.Join(g.Broadcast(t.Context(), 0, list), holds(list, round), g.Agent().DeregisterMem(t.Context(), list)))
			}
		})
	}
}

func TestCollectives(t *testing.T) {
	for _, size := range []int{1, 5} {
		run(t, size, agent.Config{}, func(g *Group) {
			me, root, ctx := uint64(g.Rank()), size-1, t.Context()
			var send, recv []memreg.List
			for rank := range uint64(size) {
				send, recv = append(send, filled(g, memreg.DRAM, 1000*me+rank, 10*me+rank)), append(recv, filled(g, memreg.VRAM, 1000*rank+me, 99))
			}
			assert.NoError(t, g.AllToAllV(ctx, send, recv))
			for rank := range uint64(size) {
				assert.NoError(t, holds(recv[rank], 10*rank+me))
			}

			mine := filled(g, memreg.DRAM, 1000*uint64(root)+me, 99)
			assert.NoError(t, errors.Join(g.Scatter(ctx, root, send, mine), holds(mine, 10*uint64(root)+me)))
			assert.NoError(t, g.Gather(ctx, root, filled(g, memreg.DRAM, 1000*me+uint64(root), 500+me), recv))
			for rank := 0; g.Rank() == root && rank < size; rank++ {
				assert.NoError(t, holds(recv[rank], 500+uint64(rank)))
			}
			data := filled(g, memreg.VRAM, 777, me)
			assert.NoError(t, errors.Join(g.Broadcast(ctx, root, data), holds(data, uint64(root)), g.Barrier(ctx)))
		})
	}
}

func TestAFailureReachesEveryWaiter(t *testing.T) {
	for name, c := range map[string]struct {
		act      func(context.Context, *Group) error
		sentinel error
		words    string
	}{
		"size": {func(ctx context.Context, g *Group) error {
			return g.Recv(0, 0, filled(g, memreg.DRAM, 9, 0)).Wait(ctx)
		}, xfer.ErrMismatch, "it receives 9 bytes where rank 0 sends 8"},
		"leaving": {func(_ context.Context, g *Group) error { return g.Close() }, xfer.ErrPeerDown, "it has"},
		"parts":   {func(ctx context.Context, g *Group) error { return g.AllToAllV(ctx, nil, nil) }, xfer.ErrInvalid, "0 parts"},
		"absence": {func(context.Context, *Group) error { return nil }, xfer.ErrTimeout, "rank 0 gave up"},
	} {
		run(t, 3, agent.Config{}, func(g *Group) {
			ctx, data := t.Context(), filled(g, memreg.DRAM, 8, 0)
			switch g.Rank() {
			case 0:
				if name == "absence" {
					var cancel func()
					ctx, cancel = context.WithTimeout(ctx, 200*time.Millisecond)
					defer cancel()
				}
				blames(t, g.Send(2, 0, data).Wait(ctx), 2, c.sentinel, c.words)
			case 1:
				blames(t, g.Recv(0, 7, data).Wait(ctx), 2, c.sentinel, c.words)
				blames(t, g.Barrier(ctx), 2, c.sentinel, c.words)
			default:
				time.Sleep(50 * time.Millisecond) // so that the others have finished joining
				if err := c.act(ctx, g); err != nil {
					blames(t, err, 2, c.sentinel, c.words)
				}
			}
		})
	}
}

func TestABadOperationFailsAlone(t *testing.T) {
	run(t, 2, agent.Config{}, func(g *Group) {
		data := filled(g, memreg.DRAM, 8, 0)
		blames(t, g.Send(2, 0, data).Wait(t.Context()), g.Rank(), xfer.ErrInvalid, "rank 2")
		blames(t, g.Send(0, -1, data).Wait(t.Context()), g.Rank(), xfer.ErrInvalid, "tag -1")
		blames(t, g.Recv(0, 0, data.Slice(0, 1<<30)).Wait(t.Context()), g.Rank(), xfer.ErrNotRegistered, "descriptor 0")
		assert.NoError(t, g.Barrier(t.Context()))
	})
}

func TestJoiningNamesTheRankAtFault(t *testing.T) {
	for _, c := range []struct {
		members  []Config
		rank     int
		sentinel error
		words    string
	}{
		{[]Config{{Size: 4}, {Rank: 1, Size: 4, Timeout: time.Second}, {Rank: 3, Size: 4}}, 2, xfer.ErrTimeout, "the missing ranks are [2]"},
		{[]Config{{Size: 3, Timeout: time.Second}, {Rank: 2, Size: 3}}, 1, xfer.ErrTimeout, "it has not joined"},
		{[]Config{{Rank: 1, Size: 2, Timeout: 200 * time.Millisecond}}, 0, xfer.ErrTimeout, "no metadata listener"},
		{[]Config{{Size: 2}, {Rank: 5, Size: 6}}, 5, xfer.ErrMismatch, "a size of 6"},
		{[]Config{{Size: 3}, {Rank: 1, Size: 3, Timeout: 2 * time.Second}, {Rank: 1, Size: 3, Timeout: 2 * time.Second}}, 1, xfer.ErrInvalid, "two processes"},
		{[]Config{{Rank: 2, Size: 2}}, 2, xfer.ErrInvalid, "a size of 2"},
	} {
		addr := freeAddr()
		together(len(c.members), func(i int) {
			config := c.members[i]
			config.Addr = addr
			_, err := Join(t.Context(), config)
			if require.Error(t, err); i == 0 || c.words != "two processes" { // rank 0 can answer only one of a name
				blames(t, err, c.rank, c.sentinel, c.words)
			}
		})
	}
}

func FuzzMessages(f *testing.F) {
	f.Add(offer{1, memreg.Runs{Runs: []memreg.Run{{Addr: 8, Len: 4, Stride: 4, Count: 2}}}}.appendTo(header(msgOffer, 0, 0)))
	f.Add(header(msgLanded, 1, 0))
	f.Add(control{MetadataFor: 1, Retry: 2}.encode())
	f.Add(control{Down: true, Failure: &failure{Rank: 7}}.encode())
	f.Fuzz(func(t *testing.T, msg []byte) {
		run(t, 1, agent.Config{}, func(g *Group) {
			data := filled(g, memreg.DRAM, 8, 1)
			ops := []*Op{g.Send(0, 0, data), g.Recv(0, 1, filled(g, memreg.DRAM, 8, 2))}
			g.handle(xfer.Notif{From: g.Name(0), Msg: msg})
			assert.NoError(t, holds(data, 1))
			_ = g.abort(0, xfer.ErrCanceled) // every operation must then end
			_ = Wait(t.Context(), ops...)
		})
	})
}
