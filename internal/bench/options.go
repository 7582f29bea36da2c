// Package bench times transfers between two agents, for `ferry bench`.
package bench

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"

	"github.com/docker/go-units"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Options says what to measure.
type Options struct {
	Label, Mode   string
	Local, Remote memreg.Kind
	GPU           int
	RemoteGPU     int
	Alloc         bool // time memory from Alloc, rather than from mmap or cuMemAlloc
	Ops           []xfer.Op
	Cases         []Case
	Iters         int
	Seconds       float64
	Seed          uint64
	PingPong      bool
}

// Case is a shape of request: Count blocks of Size bytes.
type Case struct {
	Size  uint64
	Count int
	// Scattered blocks are picked at random, on each side, from a pool of twice as many.
	Scattered bool
}

// ParseCase reads SIZExCOUNT[:s|:c], such as 32Kx4096:s. A lone size is one block.
func ParseCase(text string, scattered bool) (Case, error) {
	shape, layout, _ := strings.Cut(strings.ToLower(strings.TrimSpace(text)), ":")
	size, count, hasCount := strings.Cut(shape, "x")
	bytes, err := units.RAMInBytes(strings.TrimSpace(size))
	c := Case{Size: uint64(bytes), Count: 1, Scattered: layout == "s" || layout == "" && scattered}
	if err == nil && hasCount {
		c.Count, err = strconv.Atoi(strings.TrimSpace(count))
	}
	switch {
	case err != nil || bytes <= 0 || c.Count <= 0 || layout != "" && layout != "s" && layout != "c":
		return c, fmt.Errorf("case %q: write SIZExCOUNT, with :s for scattered blocks, such as 1Mx1 or 32KiBx4096:s", text)
	case c.Count > xfer.MaxDescs || c.Size > 1<<40/uint64(c.Count):
		return c, fmt.Errorf("case %q: the most is %d blocks and 1 TiB", text, xfer.MaxDescs)
	}
	return c, nil
}

func (c Case) poolBlocks() int {
	if c.Scattered {
		return 2 * c.Count
	}
	return c.Count
}

func (c Case) poolBytes() uint64 { return uint64(c.poolBlocks()) * c.Size }

// The two sides.
const (
	initiator = iota
	target
)

// blocks lists the pool blocks that a side uses, in the order of the transfer.
func (c Case) blocks(side int, seed uint64) []int {
	if c.Scattered {
		return rand.New(rand.NewPCG(seed, uint64(side))).Perm(c.poolBlocks())[:c.Count]
	}
	return sequence(c.Count)
}

func sequence(n int) []int {
	all := make([]int, n)
	for i := range all {
		all[i] = i
	}
	return all
}
