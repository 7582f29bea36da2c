package group

import (
	"math/bits"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// maxBlocks leaves room for two layouts to be cut against each other in one request.
const maxBlocks = xfer.MaxDescs / 2

func runsOf(list memreg.List) memreg.Runs {
	runs := memreg.Runs{Kind: list.Kind}
	for descs := list.Descs; len(descs) > 0; {
		r := memreg.LeadingRun(descs)
		if r.Stride < r.Len {
			r.Count = 1
		}
		runs.Runs, descs = append(runs.Runs, r), descs[r.Count:]
	}
	return runs
}

// sizeOf is the number of bytes in a layout.
func sizeOf(runs memreg.Runs) (size uint64, err error) {
	var blocks uint64
	for _, r := range runs.Runs {
		high, n := bits.Mul64(r.Len, r.Count)
		if r.Count > maxBlocks-blocks || high != 0 || size+n < size {
			return 0, xfer.Errorf(xfer.ErrLimit, "a message has at most %d blocks, and fits in memory", maxBlocks)
		}
		blocks, size = blocks+r.Count, size+n
	}
	return size, nil
}

// reader walks through a layout.
type reader struct {
	runs  []memreg.Run
	block uint64
	rest  memreg.Desc
}

// more moves on to a block that has bytes left, if there is one.
func (r *reader) more() bool {
	for r.rest.Len == 0 && len(r.runs) > 0 {
		if r.block == r.runs[0].Count {
			r.runs, r.block = r.runs[1:], 0
		} else {
			r.rest, r.block = r.runs[0].Block(r.block), r.block+1
		}
	}
	return r.rest.Len > 0
}

func (r *reader) take(n uint64) memreg.Desc {
	d := r.rest.Slice(0, n)
	r.rest = r.rest.Slice(n, r.rest.Len-n)
	return d
}

// pair cuts two layouts of one size into lists that match descriptor by descriptor.
func pair(a, b memreg.Runs) (x, y memreg.List) {
	x.Kind, y.Kind = a.Kind, b.Kind
	for ra, rb := (reader{runs: a.Runs}), (reader{runs: b.Runs}); ra.more() && rb.more(); {
		n := min(ra.rest.Len, rb.rest.Len)
		x.Descs, y.Descs = append(x.Descs, ra.take(n)), append(y.Descs, rb.take(n))
	}
	return x, y
}
