// Halo runs a heat stencil on a grid whose columns are divided among processes.
// Each step they swap edge columns, which are strided, with their neighbours. At
// the end each checks its part against the same run in one process.
package main

import (
	"context"
	"flag"
	"log"
	"slices"
	"time"
	"unsafe"

	"github.com/ferryxfer/ferry/examples/ranks"
	"github.com/ferryxfer/ferry/group"
	"github.com/ferryxfer/ferry/memreg"
)

var (
	size  = flag.Int("ranks", 4, "the number of processes")
	side  = flag.Int("side", 512, "the rows and columns of the whole grid")
	steps = flag.Int("steps", 200, "the number of steps")
)

// strip is some columns of the grid, with a border of one cell.
type strip struct {
	cells, next []float64
	width       int
}

func newStrip(first, end int) *strip {
	s := &strip{width: end - first + 2}
	s.cells, s.next = make([]float64, (*side+2)*s.width), make([]float64, (*side+2)*s.width)
	for y := 1; y <= *side; y++ {
		for x := first; x < end; x++ {
			s.row(y)[x-first] = float64((x*7 + y*13) % 101)
		}
	}
	return s
}

func (s *strip) row(y int) []float64 { return s.cells[y*s.width+1:][:s.width-2] }

func (s *strip) step() {
	for y := 1; y <= *side; y++ {
		for at := y*s.width + 1; at < (y+1)*s.width-1; at++ {
			s.next[at] = (s.cells[at-1] + s.cells[at+1] + s.cells[at-s.width] + s.cells[at+s.width]) / 4
		}
	}
	s.cells, s.next = s.next, s.cells
}

func bytesOf(cells []float64) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&cells[0])), 8*len(cells))
}

func (s *strip) column(x int) memreg.Runs {
	top := memreg.DescOf(bytesOf(s.cells[s.width+x:]))
	return memreg.Runs{Kind: memreg.DRAM, Runs: []memreg.Run{{Addr: top.Addr, Len: 8, Stride: 8 * uint64(s.width), Count: uint64(*side)}}}
}

func main() {
	flag.Parse()
	ranks.Run(*size, func(ctx context.Context, g *group.Group) {
		if *side < g.Size() || *side > 1<<14 {
			log.Fatalf("a side of %d: use %d to 16384", *side, g.Size())
		}
		first, end := *side*g.Rank()/g.Size(), *side*(g.Rank()+1)/g.Size()
		s := newStrip(first, end)
		ranks.Must(g.Agent().RegisterBytes(bytesOf(s.cells)))
		ranks.Must(g.Agent().RegisterBytes(bytesOf(s.next)))

		start := time.Now()
		for range *steps {
			var ops []*group.Op
			if left := g.Rank() - 1; left >= 0 {
				ops = append(ops, g.SendStrided(left, 0, s.column(1)), g.RecvStrided(left, 0, s.column(0)))
			}
			if right := g.Rank() + 1; right < g.Size() {
				ops = append(ops, g.SendStrided(right, 0, s.column(s.width-2)), g.RecvStrided(right, 0, s.column(s.width-1)))
			}
			ranks.Check(group.Wait(ctx, ops...))
			s.step()
		}
		took := time.Since(start)

		whole := newStrip(0, *side)
		for range *steps {
			whole.step()
		}
		for y := 1; y <= *side; y++ {
			if !slices.Equal(s.row(y), whole.row(y)[first:end]) {
				log.Fatalf("rank %d: row %d differs from the run in one process", g.Rank(), y)
			}
		}
		log.Printf("rank %d: columns %d to %d match after %d steps, which took %v", g.Rank(), first, end-1, *steps, took.Round(time.Microsecond))
	})
}
