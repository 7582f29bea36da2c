package cuda

import "errors"

// ChunkGranularity divides the size of every VMM chunk.
const ChunkGranularity = 2 << 20

// Chunks is VMM memory: chunks mapped end to end in one reservation.
type Chunks struct {
	Addr, Size uint64

	driver Driver
	dev    int
	mapped []uint64
	next   uint64
}

// ReserveChunks reserves addresses for chunks that add up to size bytes.
func ReserveChunks(d Driver, dev int, size uint64) (*Chunks, error) {
	addr, err := d.Reserve(dev, size)
	if err != nil {
		return nil, err
	}
	return &Chunks{Addr: addr, Size: size, driver: d, dev: dev, next: addr}, nil
}

// Append has place map the next n bytes, by CreateChunk or ImportChunk. With
// the last chunk the memory becomes usable.
func (c *Chunks) Append(n uint64, place func(addr uint64) error) error {
	if n > c.Addr+c.Size-c.next {
		return errors.New("the chunks overrun their reservation")
	}
	if err := place(c.next); err != nil {
		return err
	}
	if c.mapped, c.next = append(c.mapped, n), c.next+n; c.next < c.Addr+c.Size {
		return nil
	}
	return c.driver.GrantAccess(c.dev, c.Addr, c.Size)
}

// Unmap empties the reservation, which can then be filled again. The memory itself goes when no process maps it.
func (c *Chunks) Unmap() {
	_ = c.driver.Unmap(c.dev, c.Addr, c.mapped) // fails only if the context is dead
	c.mapped, c.next = nil, c.Addr
}

// Free is Unmap, and frees the addresses.
func (c *Chunks) Free() {
	c.Unmap()
	_ = c.driver.Unreserve(c.dev, c.Addr, c.Size) // as above
}
