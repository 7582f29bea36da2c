package cuda

import "os"

// Symmetric is for memory that several GPUs hold in the same shape.
type Symmetric interface {
	// NewMulticast makes an object for that many GPUs, and the file that the others import.
	NewMulticast(dev, devices int, n uint64) (Multicast, *os.File, error)
	ImportMulticast(dev int, f *os.File) (Multicast, error)
	JoinMulticast(dev int, m Multicast) error
	// BindMulticast puts dev's chunk behind the object, and maps the object at a
	// reserved address. It blocks until every GPU has joined.
	BindMulticast(dev int, m Multicast, chunk, n, addr uint64) error
	ReleaseMulticast(dev int, m Multicast, n uint64)
	// Combine launches the kernel of that name.
	Combine(s Stream, blocks int, args *CombineArgs) error
}

// Multicast is the handle of a multicast object.
type Multicast uint64

// MaxRanks is the most buffers that one launch combines.
const MaxRanks = 32

// Element is what the kernel sums.
type Element uint32

// The elements. Bytes are only copied.
const (
	Bytes Element = iota
	Float32
	BFloat16
	Float16
)

// Size is that of one element.
func (e Element) Size() uint64 { return [...]uint64{1, 4, 2, 2}[e] }

// CombineArgs is the kernel's argument: the offsets from Begin to End of every
// target become the sum over the sources. kernel/combine.cu has the details.
type CombineArgs struct {
	From, To         [MaxRanks]uint64
	Multicast        uint64
	Begin, End       uint64
	Sources, Targets uint32
	Element          Element
}
