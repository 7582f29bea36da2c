package group

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/wire"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Symmetric is a range that every member has at the same place in a Buffer.
type Symmetric struct {
	// Unicast makes Broadcast and AllReduce use peer loads and stores even where
	// there is a multicast pointer. Every member must set it alike.
	Unicast bool

	group       *Group
	buffer      *Buffer
	offset, len uint64
}

// Peer is the address of a rank's range, for this member's own code and kernels.
// It stays valid until this member frees the buffer, even if the rank dies.
func (s *Symmetric) Peer(rank int) uint64 { return s.buffer.peers[rank] + s.offset }

// Multicast is the address at which multimem instructions reach every member's
// range, or the reason why there is none.
func (s *Symmetric) Multicast() (uint64, error) {
	if err := s.buffer.noMulticast; err != nil {
		return 0, xfer.Errorf(xfer.ErrNotSupported, "no multicast: %w", err)
	}
	return s.buffer.multicast + s.offset, nil
}

// shape is what the members must agree on.
type shape struct {
	Kind                memreg.Kind
	Extent, Offset, Len uint64
	Mapped              bool
}

// Rendezvous is collective. Each member names the same part of a Buffer of the same
// kind and size, such as buf.List or buf.Slice(off, n). All must be on one host.
func (g *Group) Rendezvous(ctx context.Context, part memreg.List) (*Symmetric, error) {
	s, err := g.locate(part)
	if err != nil {
		return nil, g.abort(g.rank, err)
	}
	b := s.buffer
	defer g.release(b)
	defer g.agent.ShareFile("buffer", b.memory.File())()
	ours := shape{b.Kind, b.extent, s.offset, s.len, b.peers != nil}
	all, err := g.allGather(ctx, wire.Marshal(&ours))
	for rank := 0; err == nil && rank < len(all); rank++ {
		if theirs := new(shape); wire.Unmarshal(all[rank], theirs) != nil || *theirs != ours {
			err = g.abort(rank, xfer.Errorf(xfer.ErrMismatch, "it has %+v where rank %d has %+v", *theirs, g.rank, ours))
		}
	}
	if err == nil && !ours.Mapped {
		err = g.mapPeers(ctx, b)
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

// locate finds the buffer that holds part, and acquires it.
func (g *Group) locate(part memreg.List) (*Symmetric, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for b := range g.buffers {
		if len(part.Descs) == 1 && part.Kind == b.Kind && b.Descs[0].Contains(part.Descs[0].Addr, part.Descs[0].Len) {
			return &Symmetric{group: g, buffer: b, offset: part.Descs[0].Addr - b.Descs[0].Addr, len: part.Descs[0].Len}, g.acquire(b)
		}
	}
	return nil, xfer.Errorf(xfer.ErrInvalid, "symmetric memory is one range of a buffer from the group's Alloc")
}

// useRemoteFile passes a file that a rank shares to use.
func (g *Group) useRemoteFile(ctx context.Context, rank int, name string, use func(*os.File) error) error {
	f, err := g.agent.OpenRemoteFile(ctx, g.names[rank], name)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := use(f); err != nil {
		return xfer.Errorf(xfer.ErrNotSupported, "rank %d cannot map its memory: %w", g.rank, err)
	}
	return nil
}

func (g *Group) mapPeers(ctx context.Context, b *Buffer) error {
	peers := make([]uint64, g.Size())
	for rank := range peers {
		if peers[rank] = b.Descs[0].Addr; rank == g.rank {
			continue
		}
		if err := g.useRemoteFile(ctx, rank, "buffer", func(f *os.File) (err error) {
			peers[rank], err = b.mapPeer(f)
			return err
		}); err != nil {
			return g.abort(rank, err)
		}
	}
	if err := g.Barrier(ctx); err != nil {
		return err
	}
	b.peers, b.noMulticast = peers, errors.New("it is for GPU memory")
	if b.driver == nil {
		return nil
	}
	return g.addMulticast(ctx, b)
}

// addMulticast takes the members through its steps together. A step that fails anywhere is the reason for all.
func (g *Group) addMulticast(ctx context.Context, b *Buffer) error {
	d, dev := b.driver, b.Descs[0].Device
	gpu := d.Devices()[dev]
	uuids, err := g.allGather(ctx, []byte(gpu.UUID))
	if err != nil {
		return err
	}
	var object cuda.Multicast
	var file *os.File
	stop := func() {}
	defer func() {
		stop()
		_ = file.Close() // it may be nil
	}()
	for _, step := range []func() error{
		func() (err error) {
			for rank, uuid := range uuids {
				if rank != g.rank && string(uuid) == gpu.UUID {
					return fmt.Errorf("it shares its GPU with rank %d", rank)
				}
			}
			if !gpu.Multicast || g.Size() < 2 || g.Size() > cuda.MaxRanks {
				return fmt.Errorf("it takes 2 to %d GPUs of compute capability 9.0 or later, on an NVSwitch", cuda.MaxRanks)
			} else if g.rank == 0 {
				object, file, err = d.NewMulticast(dev, g.Size(), b.extent)
				stop = g.agent.ShareFile("multicast", file)
			}
			if object != 0 {
				b.undo = append(b.undo, func() { d.ReleaseMulticast(dev, object, b.extent) })
			}
			return err
		},
		func() error {
			if g.rank != 0 {
				if err := g.useRemoteFile(ctx, 0, "multicast", func(f *os.File) (err error) {
					object, err = d.ImportMulticast(dev, f)
					return err
				}); err != nil {
					return err
				}
				b.undo = append(b.undo, func() { d.ReleaseMulticast(dev, object, b.extent) })
			}
			return d.JoinMulticast(dev, object)
		},
		func() (err error) {
			b.multicast, err = b.mapChunk(func(addr uint64) error { return d.BindMulticast(dev, object, b.Descs[0].Addr, b.extent, addr) })
			return err
		},
		func() error { return g.verifyMulticast(ctx, b) },
	} {
		var text []byte
		if err := step(); err != nil {
			text = []byte(err.Error())
		}
		outcomes, err := g.allGather(ctx, text)
		if err != nil {
			return err
		}
		for rank, text := range outcomes {
			if len(text) > 0 {
				b.noMulticast = fmt.Errorf("rank %d: %s", rank, text)
				return nil
			}
		}
	}
	return nil
}
