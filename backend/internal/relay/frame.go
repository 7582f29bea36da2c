// Package relay moves plans with the owner's help, for every backend that
// cannot touch the peer's memory itself.
//
// A plan is cut into chunks that travel over several lanes. For a write, the
// initiator packs a chunk's blocks into one buffer and the owner, having checked
// every range, scatters them; a read goes the other way. A Carrier decides how
// the buffer crosses: through the socket, or in memory that both sides map.
// Neither side touches users' memory while it waits for the other.
package relay

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// A request is, in little-endian order:
//
//	op u16, the owner's kind of memory u16, regions u32, ranges u32, payload bytes u32, Job.Posted u64
//	for each region: its generation u64
//	for each range:  address u64, length u32, region index u32
//
// and, for a write, the payload. Each gets one reply, in order:
//
//	status u32, length u32
//
// followed by that much error text or, for a read that succeeded, the payload.
const (
	requestSize = 24
	rangeSize   = 16
	replySize   = 8
	maxText     = 1024
)

const (
	statusOK      = iota
	statusWorking // not the reply: the payload is arriving slowly, or waits for staging memory
	firstFailure
)

// failures lists the errors that a status can carry, from firstFailure on.
var failures = []error{xfer.ErrFault, xfer.ErrStale, xfer.ErrNotRegistered, xfer.ErrFenced}

var le = binary.LittleEndian

// maxRanges bounds the list of a chunk of the given size.
func maxRanges(chunk uint64) int { return int(max(chunk/128, 256)) }

// encoder builds requests.
type encoder struct {
	head  []byte
	gens  []uint64
	index []uint32 // by the plan's remote region: its position in gens, plus 1
	used  []uint32
}

// request describes segs, which are part of plan. Ranges that are contiguous at the owner are joined.
func (e *encoder) request(plan *backend.Plan, posted backend.Stamp, segs []backend.Segment, size uint64) []byte {
	if len(e.index) < len(plan.Remote) {
		e.index = make([]uint32, len(plan.Remote))
	}
	e.gens, e.used = e.gens[:0], e.used[:0]
	for i := range segs {
		if r := segs[i].R; e.index[r] == 0 {
			e.gens, e.used = append(e.gens, plan.Remote[r].Gen), append(e.used, r)
			e.index[r] = uint32(len(e.gens))
		}
	}
	b := slices.Grow(e.head[:0], requestSize+8*len(e.gens)+rangeSize*len(segs))[:requestSize]
	for _, gen := range e.gens {
		b = le.AppendUint64(b, gen)
	}
	ranges := 0
	for i := 0; i < len(segs); ranges++ {
		addr, n, r := segs[i].Remote, segs[i].Len, segs[i].R
		for i++; i < len(segs) && segs[i].Remote == addr+n && segs[i].R == r; i++ {
			n += segs[i].Len
		}
		b = le.AppendUint64(le.AppendUint64(b, addr), n|uint64(e.index[r]-1)<<32)
	}
	for _, r := range e.used {
		e.index[r] = 0
	}
	for i, v := range [...]uint32{uint32(plan.Op) | uint32(plan.RemoteKind)<<16, uint32(len(e.gens)), uint32(ranges), uint32(size)} {
		le.PutUint32(b[4*i:], v)
	}
	le.PutUint64(b[16:], uint64(posted))
	e.head = b
	return b
}

// request is a parsed request. Its segments have the owner's addresses as Local.
type request struct {
	op     xfer.Op
	kind   memreg.Kind
	posted backend.Stamp
	size   uint64
	gens   []uint64
	segs   []backend.Segment
	buf    [4096]byte
}

// read parses the next request of a lane whose chunks are at most limit bytes.
// Memory grows with the bytes that arrive, not with the counts that they claim.
func (q *request) read(r io.Reader, limit uint64) error {
	h := q.buf[:requestSize]
	if _, err := io.ReadFull(r, h); err != nil {
		return err
	}
	op, regions, ranges := le.Uint16(h), int(le.Uint32(h[4:])), int(le.Uint32(h[8:]))
	q.op, q.kind, q.size, q.posted = xfer.Op(op), memreg.Kind(h[2]), uint64(le.Uint32(h[12:])), backend.Stamp(le.Uint64(h[16:]))
	if op > uint16(xfer.Write) || q.size > limit || ranges > maxRanges(limit) || regions < 1 || regions > ranges {
		return fmt.Errorf("a malformed request: op %d, %d regions, %d ranges, %d bytes", op, regions, ranges, q.size)
	}
	q.gens, q.segs = q.gens[:0], q.segs[:0]
	for len(q.gens) < regions {
		b := q.buf[:min(len(q.buf), 8*(regions-len(q.gens)))]
		if _, err := io.ReadFull(r, b); err != nil {
			return err
		}
		for ; len(b) > 0; b = b[8:] {
			q.gens = append(q.gens, le.Uint64(b))
		}
	}
	var total uint64
	for len(q.segs) < ranges {
		b := q.buf[:min(len(q.buf), rangeSize*(ranges-len(q.segs)))]
		if _, err := io.ReadFull(r, b); err != nil {
			return err
		}
		for ; len(b) > 0; b = b[rangeSize:] {
			q.segs = append(q.segs, backend.Segment{})
			s := &q.segs[len(q.segs)-1]
			s.Local, s.Len, s.L = le.Uint64(b), uint64(le.Uint32(b[8:])), le.Uint32(b[12:])
			if total += s.Len; s.Len == 0 || int(s.L) >= regions {
				return errors.New("a malformed range")
			}
		}
	}
	if total != q.size {
		return fmt.Errorf("ranges of %d bytes for a payload of %d", total, q.size)
	}
	return nil
}

// check fails unless every range lies in its region, and all regions are of the request's kind.
func (q *request) check(regions []*backend.Region) error {
	for i := range q.segs {
		s := &q.segs[i]
		if r := regions[s.L]; !r.Contains(s.Local, s.Len) || r.Kind != q.kind {
			return xfer.Errorf(xfer.ErrNotRegistered, "%#x+%d is outside its region", s.Local, s.Len)
		}
	}
	return nil
}

func appendReply(b []byte, status uint32, text string) []byte {
	return append(le.AppendUint32(le.AppendUint32(b, status), uint32(len(text))), text...)
}

func appendFailure(b []byte, err error) []byte {
	i := max(0, slices.IndexFunc(failures, func(sentinel error) bool { return errors.Is(err, sentinel) }))
	text := err.Error()
	return appendReply(b, uint32(firstFailure+i), text[:min(len(text), maxText)])
}

// refusal is an error from the owner.
type refusal struct {
	sentinel error
	text     string
}

func (r *refusal) Error() string { return "the peer answered: " + r.text }
func (r *refusal) Unwrap() error { return r.sentinel }

// readReply returns the status, and the owner's error if it is a failure.
func readReply(r io.Reader, buf *[replySize]byte) (status uint32, refused, err error) {
	if _, err := io.ReadFull(r, buf[:]); err != nil {
		return 0, nil, err
	}
	status, n := le.Uint32(buf[:]), le.Uint32(buf[4:])
	switch {
	case status >= uint32(firstFailure+len(failures)) || n > maxText || status < firstFailure && n > 0:
		return 0, nil, fmt.Errorf("a malformed reply: status %d, %d bytes", status, n)
	case status < firstFailure:
		return status, nil, nil
	}
	text := make([]byte, n)
	_, err = io.ReadFull(r, text)
	return status, &refusal{failures[status-firstFailure], string(text)}, err
}
