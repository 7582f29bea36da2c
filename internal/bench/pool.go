package bench

import (
	"fmt"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
)

// poolSpec is one side's memory.
type poolSpec struct {
	Kind  memreg.Kind
	Bytes uint64
	GPU   int
	Alloc bool
}

// pool is memory that fits every case.
type pool struct {
	memreg.List
	spec poolSpec
	side int
	free func()
}

// newPool allocates, except for Alloc memory, which has to wait for register.
func newPool(spec poolSpec, side int) (p *pool, err error) {
	p = &pool{spec: spec, side: side, free: func() {}}
	if !spec.Alloc {
		p.List, p.free, err = rawmem.Alloc(spec.Kind, spec.Bytes, spec.GPU)
	}
	return p, err
}

func (p *pool) register(a *agent.Agent) error {
	if !p.spec.Alloc {
		return a.RegisterMem(p.List)
	}
	buf, err := a.Alloc(p.spec.Kind, p.spec.Bytes, agent.OnDevice(p.spec.GPU))
	if err == nil {
		p.List = buf.List
	}
	return err
}

// round is one case of a run. Its number makes its data unlike any other's.
type round struct {
	Case
	Number, Seed uint64
}

func (r round) pattern(side int) rawmem.Content { return rawmem.Pattern(2*r.Number + uint64(side)) }

func (p *pool) fill(r round) error {
	return rawmem.Fill(p.Kind, p.Descs[0].Slice(0, r.poolBytes()), r.pattern(p.side))
}

// verify checks the blocks that moved, and that the rest of the pool is untouched.
func (p *pool) verify(r round) error {
	to, from := r.blocks(p.side, r.Seed), r.blocks(1-p.side, r.Seed)
	moves := make([]rawmem.Move, len(to))
	for i := range moves {
		moves[i] = rawmem.Move{To: uint64(to[i]) * r.Size, From: uint64(from[i]) * r.Size, Len: r.Size}
	}
	want := rawmem.Overlay(r.pattern(p.side), r.pattern(1-p.side), moves)
	if err := rawmem.Check(p.Kind, p.Descs[0].Slice(0, r.poolBytes()), want); err != nil {
		return fmt.Errorf("the destination holds the wrong bytes: %w", err)
	}
	return nil
}

func describe(pool memreg.List, c Case, blocks []int) memreg.List {
	list := memreg.List{Kind: pool.Kind, Descs: make([]memreg.Desc, len(blocks))}
	for i, block := range blocks {
		list.Descs[i] = pool.Descs[0].Slice(uint64(block)*c.Size, c.Size)
	}
	return list
}
