package cudafake

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
)

// A GPU's memory is a shared file, whose first page names the GPU.
const headerSize = 4096

var errInvalid = errors.New("CUDA_ERROR_INVALID_VALUE (1)")

func kindOf(m *memory) memreg.Kind {
	if m.Type == cuda.Pinned {
		return memreg.DRAM
	}
	return memreg.VRAM
}

func (d *Driver) add(m *memory) {
	d.use(m.Device)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastID++
	r := new(region.Region)
	r.Addr, r.Len, r.Kind = m.Base, m.Size, kindOf(m)
	m.ID, d.memory[r] = d.lastID, m
	d.table.Insert(r)
}

// remove takes out the memory that starts at base.
func (d *Driver) remove(base uint64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	r := d.table.FindAnywhere(base)
	if r == nil || r.Addr != base {
		return errInvalid
	}
	m := d.memory[r]
	delete(d.memory, r)
	d.table.Remove(r)
	if m.file == nil {
		return nil
	}
	hostmem.Unmap(m.data)
	return m.file.Close()
}

// find needs d.mu.
func (d *Driver) find(addr uint64) *memory { return d.memory[d.table.FindAnywhere(addr)] }

func (d *Driver) create(dev int, addr, n uint64, typ cuda.Type, exportable bool) error {
	if dev < 0 || dev >= len(d.visible) {
		return fmt.Errorf("there is no CUDA device %d; this process sees %d", dev, len(d.visible))
	}
	data, file, err := hostmem.NewShared(headerSize + n)
	if err != nil {
		return err
	}
	data[0] = byte(d.visible[dev])
	m := &memory{data: data, file: file, gpu: d.visible[dev], exportable: exportable}
	if m.Allocation = (cuda.Allocation{Type: typ, Base: addr, Size: n, Device: dev}); typ != cuda.Chunk {
		m.access = []int{dev}
	}
	d.add(m)
	return nil
}

// open maps the memory behind a file of another process.
func (d *Driver) open(dev int, addr, n uint64, typ cuda.Type, path string) error {
	if err := injected(&d.FailImports); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	data, err := hostmem.MapShared(file, headerSize+n)
	if err != nil {
		return errors.Join(err, file.Close())
	}
	m := &memory{data: data, file: file, gpu: int(data[0]), imported: true}
	if m.Allocation = (cuda.Allocation{Type: typ, Base: addr, Size: n, Device: dev}); typ == cuda.Plain {
		m.access = []int{dev}
	}
	d.add(m)
	if typ == cuda.Plain && !canAccess(d.visible[dev], m.gpu) {
		return errors.Join(errors.New("cuIpcOpenMemHandle: CUDA_ERROR_PEER_ACCESS_UNSUPPORTED (217)"), d.remove(addr))
	}
	return nil
}

// Reserve implements cuda.Driver. Like the real one, it tends to reuse addresses.
func (d *Driver) Reserve(_ int, n uint64) (uint64, error) {
	// The extra page keeps allocations from being adjacent.
	b, err := unix.Mmap(-1, 0, int(n)+4096, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return 0, errors.New("CUDA_ERROR_OUT_OF_MEMORY (2)")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.reserved[hostmem.Addr(b)] = b
	return hostmem.Addr(b), nil
}

// Unmap implements cuda.Driver.
func (d *Driver) Unmap(_ int, addr uint64, chunks []uint64) (err error) {
	for _, n := range chunks {
		err, addr = errors.Join(err, d.remove(addr)), addr+n
	}
	return err
}

// Unreserve implements cuda.Driver.
func (d *Driver) Unreserve(_ int, addr, _ uint64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	hostmem.Unmap(d.reserved[addr])
	delete(d.reserved, addr)
	return nil
}

// place reserves addresses for one piece of memory.
func (d *Driver) place(n uint64, f func(addr uint64) error) (uint64, error) {
	addr, err := d.Reserve(0, n)
	if err != nil {
		return 0, err
	}
	if err := f(addr); err != nil {
		return 0, errors.Join(err, d.Unreserve(0, addr, n))
	}
	return addr, nil
}

// Alloc implements cuda.Driver.
func (d *Driver) Alloc(dev int, n uint64) (uint64, error) {
	return d.place(n, func(addr uint64) error { return d.create(dev, addr, n, cuda.Plain, true) })
}

// Free implements cuda.Driver.
func (d *Driver) Free(dev int, addr uint64) error {
	return errors.Join(d.remove(addr), d.Unreserve(dev, addr, 0))
}

// Available implements cuda.Driver.
func (*Driver) Available(int) (uint64, error) { return 1 << 30, nil }

// Allocation implements cuda.Driver.
func (d *Driver) Allocation(addr uint64) (cuda.Allocation, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	if m := d.find(addr); m != nil {
		return m.Allocation, nil
	}
	return cuda.Allocation{}, nil
}

// Identity implements cuda.Driver.
func (d *Driver) Identity(addr uint64) uint64 {
	a, _ := d.Allocation(addr)
	return a.ID
}

// HostAlloc implements cuda.Driver.
func (d *Driver) HostAlloc(dev int, n uint64) (uint64, error) {
	b, err := hostmem.Map(n)
	if err != nil {
		return 0, err
	}
	d.mu.Lock()
	d.reserved[hostmem.Addr(b)] = b
	d.mu.Unlock()
	return hostmem.Addr(b), d.pin(dev, hostmem.Addr(b), n)
}

// HostFree implements cuda.Driver.
func (d *Driver) HostFree(dev int, addr uint64) error { return d.Free(dev, addr) }

// HostRegister implements cuda.Driver.
func (d *Driver) HostRegister(dev int, addr, n uint64) error {
	if err := injected(&d.FailPins); err != nil {
		return err
	}
	d.PinnedBytes.Add(n)
	return d.pin(dev, addr, n)
}

func (d *Driver) pin(dev int, addr, n uint64) error {
	d.mu.RLock()
	taken := len(slices.Collect(d.table.Overlapping(memreg.DRAM, memreg.Desc{Addr: addr, Len: n}))) > 0
	d.mu.RUnlock()
	if taken {
		return errors.New("cuMemHostRegister: CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED (712)")
	}
	d.add(&memory{Allocation: cuda.Allocation{Type: cuda.Pinned, Base: addr, Size: n, Device: dev}})
	return nil
}

// HostUnregister implements cuda.Driver.
func (d *Driver) HostUnregister(_ int, addr uint64) error { return d.remove(addr) }

func (d *Driver) exportable(addr uint64, typ cuda.Type) (*memory, error) {
	if err := injected(&d.FailExports); err != nil {
		return nil, err
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	if m := d.find(addr); m != nil && m.Type == typ && m.exportable && m.Base == addr {
		return m, nil
	}
	return nil, errInvalid
}

// IpcExport implements cuda.Driver.
func (d *Driver) IpcExport(_ int, base uint64) (h cuda.IpcHandle, err error) {
	m, err := d.exportable(base, cuda.Plain)
	if err != nil {
		return h, err
	}
	d.mu.RLock() // freeing closes the file
	defer d.mu.RUnlock()
	self, err := os.Readlink("/proc/self") // our PID as that mount numbers it
	binary.LittleEndian.PutUint64(h[:], m.Size)
	binary.LittleEndian.PutUint32(h[8:], uint32(os.Getpid()))
	copy(h[12:], fmt.Sprintf("/proc/%s/fd/%d", self, m.file.Fd()))
	return h, err
}

// IpcOpen implements cuda.Driver.
func (d *Driver) IpcOpen(dev int, h cuda.IpcHandle) (uint64, error) {
	n, path := binary.LittleEndian.Uint64(h[:]), unix.ByteSliceToString(h[12:])
	if int(binary.LittleEndian.Uint32(h[8:])) == os.Getpid() { // even if that was in another PID namespace
		return 0, errors.New("cuIpcOpenMemHandle: CUDA_ERROR_INVALID_CONTEXT (201)")
	}
	return d.place(n, func(addr uint64) error { return d.open(dev, addr, n, cuda.Plain, path) })
}

// IpcClose implements cuda.Driver.
func (d *Driver) IpcClose(dev int, base uint64) error { return d.Free(dev, base) }

// Extent implements cuda.Driver.
func (d *Driver) Extent(_ int, base uint64) (uint64, error) {
	a, err := d.Allocation(base)
	return a.Size, err
}

// CreateChunk implements cuda.Driver.
func (d *Driver) CreateChunk(dev int, addr, n uint64, exportable bool) error {
	if n%cuda.ChunkGranularity != 0 {
		return errInvalid
	}
	return d.create(dev, addr, n, cuda.Chunk, exportable)
}

func pathOf(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }

// ImportChunk implements cuda.Driver.
func (d *Driver) ImportChunk(dev int, addr, n uint64, f *os.File) error {
	return d.open(dev, addr, n, cuda.Chunk, pathOf(f))
}

// ExportChunk implements cuda.Driver.
func (d *Driver) ExportChunk(_ int, addr uint64) (*os.File, error) {
	m, err := d.exportable(addr, cuda.Chunk)
	if err != nil {
		return nil, err
	}
	d.mu.RLock() // freeing closes the file
	defer d.mu.RUnlock()
	return os.OpenFile(pathOf(m.file), os.O_RDWR, 0)
}

// GrantAccess implements cuda.Driver.
func (d *Driver) GrantAccess(dev int, addr, n uint64) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for r := range d.table.Overlapping(memreg.VRAM, memreg.Desc{Addr: addr, Len: n}) {
		m := d.memory[r]
		if m.Type != cuda.Chunk || !canAccess(d.visible[dev], m.gpu) {
			return errors.New("cuMemSetAccess: CUDA_ERROR_INVALID_DEVICE (101)")
		}
		m.access = append(m.access, dev)
	}
	return nil
}

// resolve returns the host address behind addr, and how much of its memory
// follows, if dev can touch it. It needs d.mu.
func (d *Driver) resolve(dev int, addr uint64) (m *memory, host, n uint64, err error) {
	switch m = d.find(addr); {
	case m == nil:
		return nil, 0, 0, fmt.Errorf("CUDA_ERROR_ILLEGAL_ADDRESS (700): %#x is not mapped", addr)
	case m.Type == cuda.Pinned:
		return m, addr, m.Base + m.Size - addr, nil
	case slices.Contains(m.access, dev) || m.Type == cuda.Plain && !m.imported && d.peers[[2]int{dev, m.Device}]:
		return m, hostmem.Addr(m.data) + headerSize + addr - m.Base, m.Base + m.Size - addr, nil
	}
	return nil, 0, 0, fmt.Errorf("CUDA_ERROR_ILLEGAL_ADDRESS (700): %#x is out of GPU %d's reach", addr, dev)
}

// move copies as dev's kernel would or, if engine is set, its copy engine.
func (d *Driver) move(dev int, p cuda.Piece, engine bool) error {
	d.mu.RLock()
	defer d.mu.RUnlock()
	for p.Len > 0 {
		var hosts [2]uint64
		n, lost := p.Len, false
		for i, addr := range [2]uint64{p.Dst, p.Src} {
			m, host, left, err := d.resolve(dev, addr)
			if err != nil {
				return err
			} else if engine && left < p.Len && m.Type != cuda.Chunk {
				return fmt.Errorf("a copy engine cannot cross the end of an allocation: %w", errInvalid)
			}
			hosts[i], n = host, min(n, left)
			lost = lost || m.Type != cuda.Pinned && m.gpu != d.visible[dev] && d.BreakPeerAccess.Load()
		}
		if !lost {
			hostmem.Copy(hosts[0], hosts[1], n)
		}
		p = cuda.Piece{Src: p.Src + n, Dst: p.Dst + n, Len: p.Len - n}
	}
	return nil
}

// Memcpy implements cuda.Driver. Unlike a stream, it takes pageable host memory.
func (d *Driver) Memcpy(dev int, dst, src, n uint64) error {
	for _, addr := range [2]uint64{dst, src} {
		if a, _ := d.Allocation(addr); a.Type == cuda.Unknown {
			if err := d.pin(dev, addr, n); err != nil {
				return err
			}
			defer func() { _ = d.remove(addr) }() // it was just added
		}
	}
	return d.move(dev, cuda.Piece{Src: src, Dst: dst, Len: n}, true)
}
