package group

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// gpuOf gives each rank a GPU of its own, with NVLink between them, if there are enough.
func gpuOf(g *Group) int {
	if fake != nil {
		return g.Rank() + 4
	}
	return g.Rank() % len(must(cuda.Open()).Devices())
}

func asContent(data []byte) rawmem.Content {
	return func(dst []byte, at uint64) { copy(dst, data[at:]) }
}

func TestPeerPointers(t *testing.T) {
	for _, kind := range []memreg.Kind{memreg.DRAM, memreg.VRAM} {
		run(t, 3, agent.Config{}, func(g *Group) {
			b, next, previous := must(g.Alloc(kind, 5000, gpuOf(g))), (g.Rank()+1)%3, (g.Rank()+2)%3
			whole, part := must(g.Rendezvous(t.Context(), b.List)), must(g.Rendezvous(t.Context(), b.Slice(1001, 100)))
			assert.Equal(t, whole.Peer(next)+1001, part.Peer(next))
			assert.NoError(t, errors.Join(
				rawmem.Fill(kind, memreg.Desc{Addr: part.Peer(next), Len: 100, Device: gpuOf(g)}, rawmem.Pattern(uint64(g.Rank()))),
				g.Signal(next), g.WaitSignal(t.Context(), previous), holds(b.Slice(1001, 100), uint64(previous))))

			base, err := whole.Multicast()
			if t.Log(err); err == nil {
				assert.Equal(t, base+1001, must(part.Multicast()), "it carries the offset")
			}
			assert.True(t, fake == nil || (err == nil) == (kind == memreg.VRAM))
			assert.NoError(t, g.Free(t.Context(), b))
			assert.ErrorIs(t, g.Free(t.Context(), b), xfer.ErrInvalid)
		})
	}
	if fake != nil {
		assert.Equal(t, cudafake.Held{}, fake.Held())
	}
}

// operands are small halves, whose sums are exact in every type and in any order.
func operands(rank int, e cuda.Element, size uint64) []byte {
	rng, data := rand.New(rand.NewPCG(uint64(rank), 0)), make([]byte, size)
	for at := uint64(0); at < size; at += e.Size() {
		cudafake.Encode(e, data[at:], float32(rng.IntN(41)-20)/2)
	}
	return data
}

// exercise checks the whole buffer after each collective on a part of it, and returns the method.
func exercise(t *testing.T, g *Group, b *Buffer, unicast bool) (method Method) {
	size := b.Descs[0].Len
	for _, part := range [][2]uint64{{0, size}, {4, 4}, {12, 40}, {20, size - 24}, {8, 0}} {
		s := must(g.Rendezvous(t.Context(), b.Slice(part[0], part[1])))
		s.Unicast = unicast
		for _, dtype := range []DType{Float32, BFloat16, Float16} {
			e := cuda.Element(dtype)
			var all [][]byte
			for rank := range g.Size() {
				all = append(all, operands(rank, e, size))
			}
			want := bytes.Clone(all[g.Rank()])
			check(rawmem.Fill(b.Kind, b.Descs[0], asContent(want)))
			method = must(s.AllReduce(t.Context(), dtype, 0))
			for at := part[0]; at < part[0]+part[1]; at += e.Size() {
				var sum float32
				for _, data := range all {
					sum += cudafake.Decode(e, data[at:])
				}
				cudafake.Encode(e, want[at:], sum)
			}
			assert.NoError(t, rawmem.Check(b.Kind, b.Descs[0], asContent(want)), "type %d, part %v", dtype, part)
		}
	}
	odd, root := must(g.Rendezvous(t.Context(), b.Slice(3, size-8))), g.Size()-1
	odd.Unicast = unicast
	check(rawmem.Fill(b.Kind, b.Descs[0], rawmem.Pattern(uint64(g.Rank()))))
	assert.Equal(t, method, must(odd.Broadcast(t.Context(), root, 0)))
	assert.NoError(t, rawmem.Check(b.Kind, b.Descs[0],
		rawmem.Overlay(rawmem.Pattern(uint64(g.Rank())), rawmem.Pattern(uint64(root)), []rawmem.Move{{To: 3, From: 3, Len: size - 8}})))
	return method
}

func TestAllReduceAndBroadcast(t *testing.T) {
	for _, size := range []int{1, 3, 4} {
		run(t, size, agent.Config{}, func(g *Group) {
			b := must(g.Alloc(memreg.VRAM, 100_004, gpuOf(g)))
			assert.Equal(t, PeerAccess, exercise(t, g, b, true))
			_, absent := must(g.Rendezvous(t.Context(), b.List)).Multicast()
			assert.Equal(t, absent == nil, exercise(t, g, b, false) == Multimem)
		})
	}
	assert.True(t, fake == nil || fake.Multicasts.Load() > 0 && fake.Fault() == nil)
}

func TestMulticastIsAbsentWithItsReason(t *testing.T) {
	if fake == nil {
		t.Skip("it stages machines that only the fake driver can be")
	}
	defer fake.BreakMulticast.Store(false)
	for words, gpus := range map[string][2]int{
		"rank 0: it shares its GPU with rank 1": {5, 5},
		"rank 1: it takes 2 to 32 GPUs":         {0, cudafake.PCIeGPU},
		"a test sum through the multicast":      {0, 1},
	} {
		fake.BreakMulticast.Store(true)
		run(t, 2, agent.Config{}, func(g *Group) {
			b := must(g.Alloc(memreg.VRAM, 1000, gpus[g.Rank()]))
			_, err := must(g.Rendezvous(t.Context(), b.List)).Multicast()
			assert.ErrorIs(t, err, xfer.ErrNotSupported)
			assert.ErrorContains(t, err, words)
			assert.Equal(t, PeerAccess, exercise(t, g, b, false))
		})
	}
}

func TestSymmetricMemoryNeedsAgreementAndOneHost(t *testing.T) {
	run(t, 2, agent.Config{}, func(g *Group) {
		_, err := g.Rendezvous(t.Context(), must(g.Alloc(memreg.DRAM, 100, 0)).Slice(uint64(g.Rank()), 10))
		assert.ErrorIs(t, err, xfer.ErrMismatch)
	})
	run(t, 2, agent.Config{}, func(g *Group) {
		s := must(g.Rendezvous(t.Context(), must(g.Alloc(memreg.VRAM, 100, gpuOf(g))).List))
		_, err := s.Broadcast(t.Context(), g.Rank(), 0)
		assert.ErrorIs(t, err, xfer.ErrMismatch)
	})
	run(t, 2, agent.Config{Backends: []string{"tcp"}}, func(g *Group) {
		_, err := g.Rendezvous(t.Context(), must(g.Alloc(memreg.DRAM, 100, 0)).List)
		assert.ErrorIs(t, err, xfer.ErrNotSupported)
	})
}

func TestFreeKeepsMemoryThatAnotherRegistrationCovers(t *testing.T) {
	for _, kind := range []memreg.Kind{memreg.DRAM, memreg.VRAM} {
		run(t, 1, agent.Config{}, func(g *Group) {
			b := must(g.Alloc(kind, 5000, gpuOf(g)))
			for _, part := range []memreg.List{b.List, b.Slice(100, 100)} {
				check(g.Agent().RegisterMem(part))
				assert.ErrorIs(t, g.Free(t.Context(), b), xfer.ErrHeld)
				assert.NoError(t, rawmem.Fill(kind, b.Descs[0], rawmem.Pattern(1)))
				check(g.Agent().DeregisterMem(t.Context(), part))
			}
			assert.NoError(t, g.Free(t.Context(), b))
		})
	}
}

func TestFreeAndCloseDuringACollective(t *testing.T) {
	closed := make(chan struct{})
	run(t, 2, agent.Config{}, func(g *Group) {
		b := must(g.Alloc(memreg.VRAM, 1000, gpuOf(g)))
		s := must(g.Rendezvous(t.Context(), b.List))
		if g.Rank() == 1 { // it never takes part
			<-closed
			return
		}
		defer close(closed)
		ended := make(chan error, 1)
		go func() {
			_, err := s.AllReduce(t.Context(), Float32, 0)
			ended <- err
		}()
		assert.Eventually(t, func() bool {
			g.mu.Lock()
			defer g.mu.Unlock()
			return b.users > 0
		}, time.Minute, time.Millisecond)
		assert.ErrorIs(t, g.Free(t.Context(), b), xfer.ErrHeld)
		assert.NoError(t, g.Close())
		assert.ErrorIs(t, <-ended, xfer.ErrClosed)
	})
	if fake != nil {
		assert.Equal(t, cudafake.Held{}, fake.Held())
	}
}
