package cudafake

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/x448/float16"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
)

// multicast is an object's shared state: for each GPU, the path of the memory that it has bound.
type multicast struct {
	devices, joined atomic.Int32
	members         [8]struct {
		joined atomic.Bool
		path   [64]byte
	}
}

const multicastSize = uint64(unsafe.Sizeof(multicast{}))

func (d *Driver) object(m cuda.Multicast) *multicast { return (*multicast)(hostmem.Pointer(uint64(m))) }

// NewMulticast implements cuda.Driver.
func (d *Driver) NewMulticast(dev, devices int, n uint64) (cuda.Multicast, *os.File, error) {
	if !d.devices[dev].Multicast || devices < 2 || n%cuda.ChunkGranularity != 0 {
		return 0, nil, errInvalid
	}
	data, file, err := hostmem.NewShared(multicastSize)
	if err != nil {
		return 0, nil, err
	}
	m := cuda.Multicast(hostmem.Addr(data))
	d.object(m).devices.Store(int32(devices))
	return m, file, nil
}

// ImportMulticast implements cuda.Driver.
func (*Driver) ImportMulticast(_ int, f *os.File) (cuda.Multicast, error) {
	data, err := hostmem.MapShared(f, multicastSize)
	return cuda.Multicast(hostmem.Addr(data)), err
}

// JoinMulticast implements cuda.Driver.
func (d *Driver) JoinMulticast(dev int, m cuda.Multicast) error {
	if !d.devices[dev].Multicast || d.object(m).members[d.visible[dev]].joined.Swap(true) {
		return errInvalid
	}
	d.object(m).joined.Add(1)
	return nil
}

// BindMulticast implements cuda.Driver.
func (d *Driver) BindMulticast(dev int, m cuda.Multicast, chunk, n, addr uint64) error {
	o := d.object(m)
	if o.joined.Load() != o.devices.Load() {
		d.Kill(errors.New("cuMulticastBindAddr would block, since a GPU has yet to join"))
	}
	h, err := d.exportable(chunk, cuda.Chunk)
	if err != nil {
		return err
	}
	self, err := os.Readlink("/proc/self")
	copy(o.members[d.visible[dev]].path[:], fmt.Sprintf("/proc/%s/fd/%d", self, h.file.Fd()))
	d.add(&memory{Allocation: cuda.Allocation{Type: cuda.Chunk, Base: addr, Size: n, Device: dev}, gpu: d.visible[dev], multicast: o})
	return err
}

// ReleaseMulticast implements cuda.Driver.
func (*Driver) ReleaseMulticast(_ int, m cuda.Multicast, _ uint64) {
	hostmem.Unmap(hostmem.Bytes(uint64(m), multicastSize))
}

// Combine implements cuda.Driver. Through a multicast pointer it reaches only what has been bound.
func (d *Driver) Combine(s cuda.Stream, _ int, args *cuda.CombineArgs) error {
	a := *args
	return d.enqueue(s, func() error {
		d.mu.RLock()
		defer d.mu.RUnlock()
		var sides [2][][]byte
		for i, bases := range [][]uint64{a.From[:a.Sources], a.To[:a.Targets]} {
			for _, base := range bases {
				_, host, n, err := d.resolve(s.Device, base)
				if err != nil || n < a.End {
					return errors.Join(errInvalid, err)
				}
				sides[i] = append(sides[i], hostmem.Bytes(host, n))
			}
		}
		if a.Multicast != 0 {
			bound, err := d.bound(s.Device, a.Multicast)
			if err != nil {
				return err
			}
			if sides[1] = nil; a.Element != cuda.Bytes {
				sides[0] = nil
			}
			for _, data := range bound {
				defer hostmem.Unmap(data)
				if sides[1] = append(sides[1], data[headerSize:]); a.Element != cuda.Bytes {
					sides[0] = sides[1]
				}
			}
			if d.Multicasts.Add(1); d.BreakMulticast.Load() {
				sides[1] = sides[1][1:]
			}
		}
		combine(sides[0], sides[1], &a)
		return nil
	})
}

func (d *Driver) bound(dev int, addr uint64) (all [][]byte, err error) {
	m, _, _, err := d.resolve(dev, addr)
	for i := 0; err == nil && i < len(m.multicast.members); i++ {
		if path := unix.ByteSliceToString(m.multicast.members[i].path[:]); path != "" {
			var file *os.File
			if file, err = os.OpenFile(path, os.O_RDWR, 0); err == nil {
				all = append(all, nil)
				all[len(all)-1], err = hostmem.MapShared(file, headerSize+m.Size)
				err = errors.Join(err, file.Close())
			}
		}
	}
	return all, err
}

func combine(sources, targets [][]byte, a *cuda.CombineArgs) {
	for at := a.Begin; at < a.End; at += a.Element.Size() {
		result := [4]byte{sources[0][at]}
		if a.Element != cuda.Bytes {
			var sum float32
			for _, source := range sources {
				sum += Decode(a.Element, source[at:])
			}
			Encode(a.Element, result[:], sum)
		}
		for _, target := range targets {
			copy(target[at:], result[:a.Element.Size()])
		}
	}
}

// Decode reads one element.
func Decode(e cuda.Element, b []byte) float32 {
	switch e {
	case cuda.Float16:
		return float16.Frombits(binary.LittleEndian.Uint16(b)).Float32()
	case cuda.BFloat16:
		return math.Float32frombits(uint32(binary.LittleEndian.Uint16(b)) << 16)
	}
	return math.Float32frombits(binary.LittleEndian.Uint32(b))
}

// Encode writes one element, rounded to the nearest even.
func Encode(e cuda.Element, b []byte, v float32) {
	switch bits := math.Float32bits(v); e {
	case cuda.Float16:
		binary.LittleEndian.PutUint16(b, float16.Fromfloat32(v).Bits())
	case cuda.BFloat16:
		binary.LittleEndian.PutUint16(b, uint16((bits+0x7fff+bits>>16&1)>>16))
	default:
		binary.LittleEndian.PutUint32(b, bits)
	}
}
