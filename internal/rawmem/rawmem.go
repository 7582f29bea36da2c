// Package rawmem gives benchmarks and tests memory as applications have it,
// from mmap or cuMemAlloc, and patterns to fill and check it with.
package rawmem

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"
	"sort"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/memreg"
)

// Alloc returns n bytes, not registered, as a list of one descriptor.
func Alloc(kind memreg.Kind, n uint64, device int) (list memreg.List, free func(), err error) {
	list = memreg.List{Kind: kind, Descs: []memreg.Desc{{Len: n}}}
	d := &list.Descs[0]
	if kind == memreg.DRAM {
		mem, err := hostmem.Map(n)
		d.Addr = hostmem.Addr(mem)
		return list, func() { hostmem.Unmap(mem) }, err
	}
	driver, err := cuda.Open()
	if err != nil {
		return list, nil, err
	}
	d.Device = device
	d.Addr, err = driver.Alloc(device, n)
	addr := d.Addr
	return list, func() { _ = driver.Free(device, addr) }, err
}

func move(kind memreg.Kind, device int, dst, src, n uint64) error {
	if kind == memreg.DRAM {
		hostmem.Copy(dst, src, n)
		return nil
	}
	driver, err := cuda.Open()
	if err != nil {
		return err
	}
	return driver.Memcpy(device, dst, src, n)
}

// Content writes the bytes that belong at an offset into some memory.
type Content func(dst []byte, offset uint64)

// Pattern is content in which no two words are alike, within a seed or across seeds.
func Pattern(seed uint64) Content {
	word := func(at uint64) uint64 {
		w := (at + (seed+1)<<40) * 0x9e3779b97f4a7c15
		return w ^ w>>32
	}
	return func(dst []byte, offset uint64) {
		for len(dst) > 0 {
			if offset%8 == 0 && len(dst) >= 8 {
				binary.LittleEndian.PutUint64(dst, word(offset))
				dst, offset = dst[8:], offset+8
			} else {
				dst[0] = byte(word(offset&^7) >> (offset % 8 * 8))
				dst, offset = dst[1:], offset+1
			}
		}
	}
}

// pieces calls f with two scratch buffers for each piece of d.
func pieces(d memreg.Desc, f func(offset uint64, a, b []byte) error) error {
	size := min(d.Len, 4<<20)
	if size == 0 {
		return nil
	}
	scratch, err := hostmem.Map(2 * size)
	if err != nil {
		return err
	}
	defer hostmem.Unmap(scratch)
	for offset := uint64(0); offset < d.Len && err == nil; offset += size {
		n := min(size, d.Len-offset)
		err = f(offset, scratch[:n], scratch[size:][:n])
	}
	return err
}

// Fill writes content over d.
func Fill(kind memreg.Kind, d memreg.Desc, content Content) error {
	return pieces(d, func(offset uint64, buf, _ []byte) error {
		content(buf, offset)
		return move(kind, d.Device, d.Addr+offset, hostmem.Addr(buf), uint64(len(buf)))
	})
}

// Check fails, naming the first wrong byte, unless d holds content.
func Check(kind memreg.Kind, d memreg.Desc, content Content) error {
	return pieces(d, func(offset uint64, want, got []byte) error {
		if err := move(kind, d.Device, hostmem.Addr(got), d.Addr+offset, uint64(len(got))); err != nil {
			return err
		}
		if content(want, offset); bytes.Equal(want, got) {
			return nil
		}
		i := 0
		for want[i] == got[i] {
			i++
		}
		return fmt.Errorf("byte %d of %d is %#x, not %#x", offset+uint64(i), d.Len, got[i], want[i])
	})
}

// Move is a copy from offset From of some content to offset To of memory.
type Move struct{ To, From, Len uint64 }

// Overlay is base after moves, which must not overlap, have brought in parts of source.
func Overlay(base, source Content, moves []Move) Content {
	moves = slices.DeleteFunc(slices.Clone(moves), func(m Move) bool { return m.Len == 0 })
	slices.SortFunc(moves, func(a, b Move) int { return cmp.Compare(a.To, b.To) })
	return func(dst []byte, offset uint64) {
		base(dst, offset)
		end := offset + uint64(len(dst))
		first := sort.Search(len(moves), func(i int) bool { return moves[i].To+moves[i].Len > offset })
		for _, m := range moves[first:] {
			if m.To >= end {
				break
			}
			from, to := max(m.To, offset), min(m.To+m.Len, end)
			source(dst[from-offset:to-offset], m.From+from-m.To)
		}
	}
}
