// Package memreg describes memory: its kinds, descriptors, and lists of them.
package memreg

import (
	"fmt"
	"strings"
	"unsafe"
)

// Kind says where memory lives.
type Kind uint8

// The kinds of memory.
const (
	DRAM Kind = iota // host memory
	VRAM             // CUDA device memory
)

// FirstCustomKind is the lowest kind that an outside storage backend may declare.
const FirstCustomKind Kind = 128

func (k Kind) String() string {
	switch k {
	case DRAM:
		return "DRAM"
	case VRAM:
		return "VRAM"
	}
	return fmt.Sprintf("Kind(%d)", uint8(k))
}

// Valid reports whether k is DRAM or VRAM.
func (k Kind) Valid() bool { return k <= VRAM }

// ParseKind reads dram, host or cpu, and vram, gpu or cuda, in any case.
func ParseKind(s string) (Kind, error) {
	switch strings.ToLower(strings.TrimSpace(s)) {
	case "dram", "host", "cpu":
		return DRAM, nil
	case "vram", "gpu", "cuda":
		return VRAM, nil
	}
	return 0, fmt.Errorf("unknown memory kind %q: use dram or vram", s)
}

// Desc is a range of addresses in its owner's process.
type Desc struct {
	Addr, Len uint64
	// Device is the owner's CUDA ordinal for VRAM. For DRAM it is a number of
	// the owner's choice, usually 0, which transfers must repeat.
	Device int
}

// DescOf describes the memory of buf.
func DescOf(buf []byte) Desc {
	return Desc{Addr: uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf)))), Len: uint64(len(buf))}
}

// End is the first address past d.
func (d Desc) End() uint64 { return d.Addr + d.Len }

// Wraps reports whether d runs past the end of the address space.
func (d Desc) Wraps() bool { return d.End() < d.Addr }

// Contains reports whether the n bytes at addr lie within d.
func (d Desc) Contains(addr, n uint64) bool {
	return addr >= d.Addr && n <= d.Len && addr-d.Addr <= d.Len-n
}

// Overlaps reports whether d and o share an address.
func (d Desc) Overlaps(o Desc) bool { return d.Addr < o.End() && o.Addr < d.End() }

// Slice is the n bytes at offset off of d.
func (d Desc) Slice(off, n uint64) Desc { return Desc{Addr: d.Addr + off, Len: n, Device: d.Device} }

func (d Desc) String() string {
	return fmt.Sprintf("%#x+%d on device %d", d.Addr, d.Len, d.Device)
}

// List is a sequence of descriptors of one kind.
type List struct {
	Kind  Kind
	Descs []Desc
}

// Slice is a list of the n bytes at offset off of l's first descriptor.
func (l List) Slice(off, n uint64) List {
	return List{Kind: l.Kind, Descs: []Desc{l.Descs[0].Slice(off, n)}}
}

// Run stands for Count blocks of Len bytes, the first at Addr and each one
// Stride bytes after the one before.
type Run struct {
	Addr, Len     uint64
	Device        int
	Stride, Count uint64
}

// Block is the run's block number i.
func (r Run) Block(i uint64) Desc {
	return Desc{Addr: r.Addr + i*r.Stride, Len: r.Len, Device: r.Device}
}

// LeadingRun is the longest evenly spaced start of descs, which must not be empty.
func LeadingRun(descs []Desc) Run {
	d := descs[0]
	r := Run{Addr: d.Addr, Len: d.Len, Device: d.Device, Count: 1}
	if len(descs) == 1 || descs[1].Addr <= d.Addr {
		return r
	}
	r.Stride = descs[1].Addr - d.Addr
	for _, next := range descs[1:] {
		if d.Addr += r.Stride; next != d || d.Addr < r.Stride {
			break
		}
		r.Count++
	}
	return r
}

// Runs is a list in compact form. Its blocks are numbered from 0, run by run.
type Runs struct {
	Kind Kind
	Runs []Run
}
