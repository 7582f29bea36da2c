// Package wire encodes and decodes msgpack that crosses between agents.
package wire

import (
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/vmihailenco/msgpack/v5"
	"github.com/vmihailenco/msgpack/v5/msgpcode"
)

const maxDepth = 8

// Marshal encodes one of our own types, which cannot fail.
func Marshal(v any) []byte {
	var buf bytes.Buffer
	enc := msgpack.NewEncoder(&buf)
	enc.UseCompactInts(true)
	if err := enc.Encode(v); err != nil {
		panic(fmt.Sprintf("wire: cannot encode %T: %v", v, err))
	}
	return buf.Bytes()
}

// Unmarshal decodes untrusted data. The decoder allocates whatever a length
// claims and recurses as deep as the input nests, so both are checked first.
func Unmarshal(data []byte, v any) error {
	r := bytes.NewReader(data)
	if err := walk(msgpack.NewDecoder(r), r, 0); err != nil {
		return err
	}
	if r.Len() != 0 {
		return fmt.Errorf("%d stray bytes at the end", r.Len())
	}
	return msgpack.Unmarshal(data, v)
}

func walk(dec *msgpack.Decoder, r *bytes.Reader, depth int) error {
	code, err := dec.PeekCode()
	if err != nil {
		return io.ErrUnexpectedEOF
	}
	var children int
	switch {
	case depth > maxDepth:
		return errors.New("nested too deeply")
	case msgpcode.IsExt(code):
		return errors.New("unexpected extension type")
	case msgpcode.IsString(code), msgpcode.IsBin(code):
		n, err := dec.DecodeBytesLen()
		if err != nil || n > r.Len() {
			return io.ErrUnexpectedEOF
		}
		_, err = r.Seek(int64(n), io.SeekCurrent)
		return err
	case msgpcode.IsFixedArray(code), code == msgpcode.Array16, code == msgpcode.Array32:
		children, err = dec.DecodeArrayLen()
	case msgpcode.IsFixedMap(code), code == msgpcode.Map16, code == msgpcode.Map32:
		children, err = dec.DecodeMapLen()
		children *= 2
	default:
		return dec.Skip()
	}
	for ; err == nil && children > 0; children-- {
		err = walk(dec, r, depth+1)
	}
	return err
}
