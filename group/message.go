package group

import (
	"encoding/binary"
	"slices"

	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// A message is a notification: a byte for its type, a 64-bit number, and a body.
const (
	msgOffer   = iota // the tag; the receive's ID, its kind and its runs. The sender is to write there.
	msgMore           // the start of the body of a long offer
	msgLanded         // the receive's ID
	msgSignal         // the tag; a payload
	msgControl        // a control, in msgpack
)

const headerSize = 9

var le = binary.LittleEndian

func header(kind byte, number uint64, room int) []byte {
	return le.AppendUint64(append(make([]byte, 0, headerSize+room), kind), number)
}

// control is any message that is not on the data path. Its set fields say which.
type control struct {
	Rank, Size  int
	Blob        []byte   // metadata: Rank's when joining, or else part of the answer to MetadataFor
	MetadataFor uint64   // requests the metadata of the memory of the receive with this ID
	Retry       uint64   // the ID of the send that needs that metadata; alone, it ends the answer
	Missing     []int    // the ranks that have yet to join
	Failure     *failure // the group has failed, unless Down is set
	Down        bool     // sent by watchPeers to its own member: Failure.Rank has disconnected
	Left        bool     // with Down: that rank called Close
}

func (c control) encode() []byte { return append(header(msgControl, 0, 0), wire.Marshal(&c)...) }

func decodeControl(msg []byte) (c control, err error) {
	if len(msg) < headerSize || msg[0] != msgControl {
		return c, errMalformed
	}
	err = wire.Unmarshal(msg[headerSize:], &c)
	return c, err
}

var errMalformed = xfer.Errorf(xfer.ErrInvalid, "it sent a notification that is not the group's")

// failure is an error on its way to the other members.
type failure struct {
	Rank  int
	Text  string
	Kinds []string
}

func newFailure(rank int, err error) *failure {
	return &failure{Rank: rank, Text: err.Error(), Kinds: xfer.KindsOf(err)}
}

func (f *failure) Error() string { return f.Text }

func (f *failure) Is(target error) bool { return slices.Contains(f.Kinds, xfer.KindOf(target)) }

// offer is a receive, as its sender sees it.
type offer struct {
	id uint64
	memreg.Runs
}

const runSize = 40

func (o offer) appendTo(b []byte) []byte {
	b = append(le.AppendUint64(b, o.id), byte(o.Kind))
	for _, r := range o.Runs.Runs {
		for _, v := range [...]uint64{r.Addr, r.Len, uint64(r.Device), r.Stride, r.Count} {
			b = le.AppendUint64(b, v)
		}
	}
	return b
}

func decodeOffer(b []byte) (o offer, err error) {
	if len(b) < 9 || (len(b)-9)%runSize != 0 {
		return o, errMalformed
	}
	o.id, o.Kind = le.Uint64(b), memreg.Kind(b[8])
	for r := range slices.Chunk(b[9:], runSize) {
		o.Runs.Runs = append(o.Runs.Runs, memreg.Run{
			Addr: le.Uint64(r), Len: le.Uint64(r[8:]), Device: int(le.Uint64(r[16:])), Stride: le.Uint64(r[24:]), Count: le.Uint64(r[32:]),
		})
	}
	return o, nil
}
