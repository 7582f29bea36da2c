package backend

import (
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Segment is one contiguous copy that lies within one region on each side.
// Each address is in its owner's process.
type Segment struct {
	Local, Remote, Len uint64
	L, R               uint32 // indices into Plan.Local and Plan.Remote
}

// Plan is a checked request: its segments are registered, not empty, and merged
// with their neighbours. Backends only read it.
type Plan struct {
	Op                    xfer.Op
	LocalKind, RemoteKind memreg.Kind
	Local, Remote         []*Region // each region once
	Segments              []Segment
	Bytes                 uint64
}

// HasVRAM reports whether either side is GPU memory.
func (p *Plan) HasVRAM() bool { return p.LocalKind == memreg.VRAM || p.RemoteKind == memreg.VRAM }
