// Package metadata is the blob that agents exchange: who an agent is, how to
// reach it, and what it has registered.
//
// A blob is the key to its agent's registered memory. Send it only to peers
// that are trusted with that memory.
package metadata

import (
	"bytes"
	"hash/crc32"
	"slices"

	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Version is the format that Encode writes. Decode reads it and all earlier ones.
const Version = 1

const (
	// MaxSize is the largest blob that Decode accepts.
	MaxSize = 256 << 20
	// MaxAddrs is the most addresses that an agent advertises.
	MaxAddrs = 256
)

// Card says who an agent is and where it runs.
type Card struct {
	Name string `msgpack:"name"`
	// Incarnation is the SHA-256 of the public key that the agent made when it
	// started. Connections prove it, so a restarted agent is never taken for the old one.
	Incarnation [32]byte `msgpack:"incarnation"`
	Started     int64    `msgpack:"started"` // Unix nanoseconds
	// Host is the kernel's boot ID, and Process is random for each process.
	// Host names and PIDs would repeat across containers.
	Host     string   `msgpack:"host"`
	Process  string   `msgpack:"process"`
	Backends []string `msgpack:"backends"`
}

// Metadata is a decoded blob.
type Metadata struct {
	Card Card `msgpack:"card"`
	// Token admits its holder to the agent's listeners.
	Token  [32]byte `msgpack:"token"`
	Socket string   `msgpack:"socket"` // a Unix socket, or empty
	Addrs  []string `msgpack:"addrs"`  // TCP addresses, likeliest first
	// Seq rises with every registration and deregistration. No region's Gen is above it.
	Seq     uint64   `msgpack:"seq"`
	GPUs    []string `msgpack:"gpus"` // UUIDs
	Regions []Region `msgpack:"regions"`
	// Partial metadata lists exactly the regions that overlap Scope. Full metadata lists all.
	Partial bool    `msgpack:"partial"`
	Scope   []Range `msgpack:"scope"`
}

// Range is a descriptor and its kind.
type Range struct {
	_msgpack  struct{} `msgpack:",as_array"` //nolint:unused // read by the codec
	Kind      memreg.Kind
	Addr, Len uint64
	Device    int
}

// RangeOf pairs kind and d.
func RangeOf(kind memreg.Kind, d memreg.Desc) Range {
	return Range{Kind: kind, Addr: d.Addr, Len: d.Len, Device: d.Device}
}

// Desc is the range without its kind.
func (r Range) Desc() memreg.Desc { return memreg.Desc{Addr: r.Addr, Len: r.Len, Device: r.Device} }

// Region is one registration.
type Region struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the codec
	Range    Range    `msgpack:",noinline"`
	Gen      uint64
	Label    string
	GPU      int // for VRAM, an index into Metadata.GPUs
	Shared   bool
}

// A blob is the msgpack array ["ferry", version, CRC-32C of body, body], where
// body is a Metadata as a msgpack map.
type envelope struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the codec
	Magic    string
	Version  int
	Sum      uint32
	Body     []byte
}

const magic = "ferry"

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Encode makes a blob.
func Encode(m *Metadata) []byte {
	body := wire.Marshal(m)
	return wire.Marshal(&envelope{Magic: magic, Version: Version, Sum: crc32.Checksum(body, castagnoli), Body: body})
}

// Decode checks and opens a blob. Its errors wrap xfer.ErrBadMetadata or xfer.ErrLimit.
//
// It skips what a later release may add to the format: unknown fields, and regions
// and scope entries of an unknown memory kind.
func Decode(blob []byte) (*Metadata, error) {
	if len(blob) > MaxSize {
		return nil, xfer.Errorf(xfer.ErrLimit, "%d bytes of metadata; the most is %d", len(blob), MaxSize)
	}
	if !bytes.HasPrefix(blob, []byte("\x94\xa5"+magic)) {
		return nil, bad("these %d bytes are not a ferry blob; it must be passed on as binary, unchanged", len(blob))
	}
	var e envelope
	if err := wire.Unmarshal(blob, &e); err != nil {
		return nil, bad("the blob is cut short or damaged: %w", err)
	}
	if e.Version < 1 || e.Version > Version {
		return nil, bad("format version %d, but this release reads up to %d: upgrade ferry", e.Version, Version)
	}
	if crc32.Checksum(e.Body, castagnoli) != e.Sum {
		return nil, bad("the blob is damaged: wrong checksum")
	}
	m := new(Metadata)
	if err := wire.Unmarshal(e.Body, m); err != nil {
		return nil, bad("%w", err)
	}
	m.Regions = slices.DeleteFunc(m.Regions, func(r Region) bool { return !r.Range.known() })
	m.Scope = slices.DeleteFunc(m.Scope, func(r Range) bool { return !r.known() })
	if err := m.check(); err != nil {
		return nil, err
	}
	return m, nil
}

func bad(format string, args ...any) error { return xfer.Errorf(xfer.ErrBadMetadata, format, args...) }

// Check fails if the card could not have come from an agent.
func (c *Card) Check() error {
	if c.Name == "" || len(c.Name) > xfer.MaxName {
		return bad("a name of %d bytes", len(c.Name))
	}
	return nil
}

func (r Range) known() bool { return r.Kind == memreg.DRAM || r.Kind == memreg.VRAM }

func (r Range) valid() bool { return r.Len > 0 && !r.Desc().Wraps() }

func (m *Metadata) check() error {
	if err := m.Card.Check(); err != nil {
		return err
	}
	if len(m.Regions) > xfer.MaxRegions || len(m.Addrs) > MaxAddrs {
		return xfer.Errorf(xfer.ErrLimit, "%d regions and %d addresses; the most is %d and %d",
			len(m.Regions), len(m.Addrs), xfer.MaxRegions, MaxAddrs)
	}
	for i, r := range m.Scope {
		if !r.valid() {
			return bad("scope entry %d (%v %v) is not a valid range", i, r.Kind, r.Desc())
		}
	}
	var last uint64
	for i, r := range m.Regions {
		switch {
		case !r.Range.valid():
			return bad("region %d (%v %v) is not a valid range", i, r.Range.Kind, r.Range.Desc())
		case r.Gen <= last || r.Gen > m.Seq:
			return bad("region %d has generation %d, out of order", i, r.Gen)
		case r.Range.Kind == memreg.VRAM && (r.GPU < 0 || r.GPU >= len(m.GPUs)):
			return bad("region %d is on GPU %d of %d", i, r.GPU, len(m.GPUs))
		}
		last = r.Gen
	}
	return nil
}
