package proto

import (
	"time"

	"github.com/ferryxfer/ferry/metadata"
)

// The methods. An ID is never reused.
var (
	// OpenLink, first on a connection, makes it the control link.
	OpenLink = Method[Hello, Hello]{1}
	// OpenLane makes a data lane of the connection that it is first on or, on a
	// link, of the socket that comes with it. A second file is the backend's.
	OpenLane = Method[Lane, Lane]{2}

	// Ping, like every call on a link, exchanges clocks.
	Ping = Method[None, None]{3}
	// Lease asks the owner of some regions to say when it drops them, and perhaps for access.
	Lease = Method[LeaseRequest, LeaseReply]{4}
	// Revoke says that regions have been dropped. The reply promises that they are no longer touched.
	Revoke = Method[Revocation, None]{5}
	// Fence is answered once the requests from before the fence in its Clock have stopped.
	Fence = Method[None, None]{6}
	// OpenFile is answered with a file that the callee shares under a name.
	OpenFile = Method[Name, None]{7}

	// FetchMetadata, LoadMetadata and ForgetMetadata are each the only request on a connection to a metadata listener.
	FetchMetadata  = Method[None, Blob]{8}
	LoadMetadata   = Method[Blob, None]{9}
	ForgetMetadata = Method[Name, None]{10}
)

// None is an empty body.
type None struct{}

// Name is that of a file or an agent.
type Name struct {
	Name string `msgpack:"name"`
}

// Blob is metadata.
type Blob struct {
	Blob []byte `msgpack:"blob"`
}

// Hello is what each side of a new link says of itself.
type Hello struct {
	Card    metadata.Card `msgpack:"card"`
	Timeout time.Duration `msgpack:"timeout"`
	// Features are in force if both sides list them.
	Features []string `msgpack:"features"`
	// Number rises with every Hello of the sender, which tells a late connection from a new one.
	Number uint64 `msgpack:"number"`
	// Mailbox is the ID of the sender's mail.Box for the receiver.
	Mailbox uint64 `msgpack:"mailbox"`
}

// Plaintext is the feature of TCP lanes without encryption.
const Plaintext = "plaintext"

// Lane describes a data lane. The reply has only the backend's Spec.
type Lane struct {
	// Link is the Number in the callee's Hello for the link that the lane belongs to.
	Link    uint64 `msgpack:"link,omitempty"`
	Backend string `msgpack:"backend,omitempty"`
	Spec    []byte `msgpack:"spec,omitempty"`
}

// LeaseRequest names regions by generation. With a Backend it also requests a
// part of each from that, and a generation of 0 then stands for no region.
type LeaseRequest struct {
	Backend string   `msgpack:"backend,omitempty"`
	Gens    []uint64 `msgpack:"gens"`
	Parts   []uint32 `msgpack:"parts"`
}

// LeaseReply answers as many of the regions as fit in a frame, from the first.
type LeaseReply struct {
	Grants []Grant `msgpack:"grants"`
}

// Grant is the answer for one region. It is an array, to be short, so a new field belongs in LeaseReply.
type Grant struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the codec
	Stale    bool     // with a Refusal, only until its owner maps memory there again
	Refusal  string
	Data     []byte
	HasFile  bool // the next of the message's files is this one's
}

// Revocation names regions by generation.
type Revocation struct {
	Gens []uint64 `msgpack:"gens"`
	// LiveAt is the owner's last sequence number before it dropped them.
	LiveAt uint64 `msgpack:"live_at"`
	// Renewed means that they are still registered, but are other memory now, and have to be leased again.
	Renewed bool `msgpack:"renewed,omitempty"`
}
