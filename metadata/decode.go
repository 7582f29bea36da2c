package metadata

import (
	"fmt"
	"math"
	"reflect"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/ferryxfer/ferry/memreg"
)

// The codec skips unknown map keys, but insists on the length of an array. These
// decoders let a later release add fields to the end of a Range or a Region.
func init() {
	msgpack.Register(Range{}, nil, func(d *msgpack.Decoder, v reflect.Value) error { return v.Addr().Interface().(*Range).decode(d) })
	msgpack.Register(Region{}, nil, func(d *msgpack.Decoder, v reflect.Value) error { return v.Addr().Interface().(*Region).decode(d) })
}

// decode reads only the kind if that is unknown, since the other fields may then mean anything.
func (r *Range) decode(d *msgpack.Decoder) error {
	a := openArray(d)
	r.Kind = memreg.Kind(min(next(&a, d.DecodeUint64), math.MaxUint8)) // a large kind must not wrap round to DRAM
	if r.known() {
		r.Addr, r.Len, r.Device = next(&a, d.DecodeUint64), next(&a, d.DecodeUint64), next(&a, d.DecodeInt)
	}
	return a.skipRest()
}

func (r *Region) decode(d *msgpack.Decoder) error {
	a := openArray(d)
	if a.advance() {
		a.err = r.Range.decode(d)
	}
	if r.Range.known() {
		r.Gen, r.Label = next(&a, d.DecodeUint64), next(&a, d.DecodeString)
		r.GPU, r.Shared = next(&a, d.DecodeInt), next(&a, d.DecodeBool)
	}
	return a.skipRest()
}

// array reads the elements of a msgpack array, and stops at the first error.
type array struct {
	d         *msgpack.Decoder
	len, read int
	err       error
}

func openArray(d *msgpack.Decoder) array {
	n, err := d.DecodeArrayLen()
	return array{d: d, len: n, err: err}
}

// advance reports whether another element can be read. It is an error if there is none.
func (a *array) advance() bool {
	if a.err == nil && a.read >= a.len {
		a.err = fmt.Errorf("a region or range has only %d fields", a.read)
	}
	a.read++
	return a.err == nil
}

func next[T any](a *array, decode func() (T, error)) (v T) {
	if a.advance() {
		v, a.err = decode()
	}
	return v
}

func (a *array) skipRest() error {
	for a.read < a.len && a.advance() {
		a.err = a.d.Skip()
	}
	return a.err
}
