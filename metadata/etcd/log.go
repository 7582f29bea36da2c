package etcd

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/maphash"
	"slices"

	"github.com/ferryxfer/ferry/metadata"
)

const (
	// maxDeltas bounds the keys of a log, and the work of replaying it.
	maxDeltas = 8192
	// keyCost is about what etcd spends on a key, besides its value.
	keyCost = 256
	// slack lets even the smallest blob take some deltas before its log is replaced.
	slack = 16 * keyCost
)

// entryLog is a publisher's record of one entry. The zero value has no log.
type entryLog struct {
	manifest
	blob   []byte // what the log replays to
	deltas int
	cost   int // in bytes of etcd's storage
}

// extend returns the log that ends in blob, and the delta to add to its parts. That
// is a new log if l has grown too long, and none if blob is nil.
func (l entryLog) extend(blob []byte) (entryLog, []byte) {
	if blob == nil {
		return entryLog{manifest: manifest{Version: version}}, nil
	}
	delta := diff(l.blob, blob)
	if l.deltas > 0 && (l.deltas == maxDeltas || l.cost+len(delta) > 2*len(blob)+slack) {
		return entryLog{}.extend(blob)
	}
	if l.deltas == 0 {
		l.manifest = manifest{Version: version, Log: rand.Text()}
	}
	l.Sum, l.blob = sumOf(blob), blob
	l.deltas++
	l.cost += len(delta) + keyCost
	return l, delta
}

// blockSize is the shortest run that diff looks for in the old blob.
const blockSize = 32

// diff returns a delta that makes blob from old. A delta is a series of steps, in
// uvarints: the length of a literal, its bytes, and then the length and offset of a
// run to copy from old. A run of length zero ends the delta.
func diff(old, blob []byte) (delta []byte) {
	// A block that repeats, as in a common label, does not say where in old we are.
	const repeated = -1
	seed, offsets := maphash.MakeSeed(), make(map[uint64]int, len(old)/blockSize)
	for at := 0; at+blockSize <= len(old); at += blockSize {
		hash, offset := maphash.Bytes(seed, old[at:at+blockSize]), at
		if _, seen := offsets[hash]; seen {
			offset = repeated
		}
		offsets[hash] = offset
	}
	step := func(literal []byte, length, offset int) {
		delta = append(binary.AppendUvarint(delta, uint64(len(literal))), literal...)
		delta = binary.AppendUvarint(binary.AppendUvarint(delta, uint64(length)), uint64(offset))
	}
	done := 0 // how much of blob the steps make
	for at := 0; len(offsets) > 0 && at+blockSize <= len(blob); {
		block := blob[at : at+blockSize]
		from, found := offsets[maphash.Bytes(seed, block)]
		if !found || from == repeated || !bytes.HasPrefix(old[from:], block) {
			at++
			continue
		}
		for at > done && from > 0 && blob[at-1] == old[from-1] {
			at, from = at-1, from-1
		}
		length := blockSize
		for at+length < len(blob) && from+length < len(old) && blob[at+length] == old[from+length] {
			length++
		}
		step(blob[done:at], length, from)
		at += length
		done = at
	}
	step(blob[done:], 0, 0)
	return delta
}

var errBadDelta = errors.New("bad delta")

// replay applies a series of deltas to blob. It works on pieces, and joins them only when
// they are many: a copy for each delta would make a long log of a large blob slow to open.
func replay(blob, deltas []byte) ([]byte, error) {
	var old, next rope
	old.add(blob)
	for r := bytes.NewBuffer(deltas); r.Len() > 0 || next.size > 0; {
		n, err := binary.ReadUvarint(r)
		if err != nil || n > uint64(r.Len()) {
			return nil, errBadDelta
		}
		next.add(r.Next(int(n)))
		length, err1 := binary.ReadUvarint(r)
		offset, err2 := binary.ReadUvarint(r)
		if size := uint64(old.size); err1 != nil || err2 != nil || offset > size || length > size-offset || next.size+int(length) > metadata.MaxSize {
			return nil, errBadDelta
		}
		next.addRun(&old, int(offset), int(length))
		if length == 0 {
			old, next = next, rope{pieces: old.pieces[:0], ends: old.ends[:0]}
			if len(old.pieces) > 64+old.size/4096 {
				old = rope{pieces: [][]byte{bytes.Join(old.pieces, nil)}, ends: []int{old.size}, size: old.size}
			}
		}
	}
	return bytes.Join(old.pieces, nil), nil
}

// rope is a blob in pieces, none of them empty.
type rope struct {
	pieces [][]byte
	ends   []int // the offset after each piece
	size   int
}

func (r *rope) add(piece []byte) {
	if len(piece) > 0 {
		r.size += len(piece)
		r.pieces, r.ends = append(r.pieces, piece), append(r.ends, r.size)
	}
}

// addRun adds a range that lies within from.
func (r *rope) addRun(from *rope, offset, length int) {
	for i, _ := slices.BinarySearch(from.ends, offset+1); length > 0; i++ {
		piece := from.pieces[i]
		piece = piece[len(piece)-(from.ends[i]-offset):]
		piece = piece[:min(len(piece), length)]
		r.add(piece)
		offset, length = offset+len(piece), length-len(piece)
	}
}
