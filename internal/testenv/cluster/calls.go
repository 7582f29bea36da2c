package cluster

import (
	"bytes"
	"context"
	"sync"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// LockedBuffer is a bytes.Buffer that is safe from any goroutine.
type LockedBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *LockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *LockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}

// CloseAgent closes the agent, and keeps the node and its memory.
var CloseAgent = Command("close", func(h *Host, _ none) error { return h.Close() })

// ShutDown closes the agent and frees the node's memory.
var ShutDown = Command("shut down", func(h *Host, _ none) error {
	if h.Agent != nil {
		if err := h.Close(); err != nil {
			return err
		}
	}
	for _, free := range h.frees {
		free()
	}
	clear(h.frees)
	if Fake != nil {
		return Fake.Fault()
	}
	return nil
})

// Source is where memory comes from.
type Source int

// The sources of memory.
const (
	Plain      Source = iota // mmap or cuMemAlloc
	FromAlloc                // Agent.Alloc
	VMM                      // 2 MiB chunks
	PrivateVMM               // chunks that cannot be exported
)

// AllocArgs describes memory to allocate.
type AllocArgs struct {
	Kind   memreg.Kind
	Size   uint64
	Device int
	Source Source
}

// Allocate registers nothing, unless the memory comes from Agent.Alloc.
var Allocate = Define("allocate", func(h *Host, a AllocArgs) (list memreg.List, err error) {
	free := func() {}
	switch {
	case h.storage != nil:
		list = h.storage(a.Size)
	case a.Source == Plain:
		list, free, err = rawmem.Alloc(a.Kind, a.Size, a.Device)
	case a.Source == FromAlloc:
		var buf *agent.Buffer
		if buf, err = h.Alloc(a.Kind, a.Size, agent.OnDevice(a.Device)); err == nil {
			list, free = buf.List, func() { _ = h.Free(context.Background(), buf) } // unless Close has
		}
	default:
		const n = cuda.ChunkGranularity
		chunks := must(cuda.ReserveChunks(Driver(), a.Device, (a.Size+n-1)/n*n))
		MapChunks(chunks, a.Device, a.Source == VMM)
		list, free = memreg.List{Kind: memreg.VRAM, Descs: []memreg.Desc{{Addr: chunks.Addr, Len: a.Size, Device: a.Device}}}, chunks.Free
	}
	if err == nil {
		h.frees[list.Descs[0].Addr] = free
	}
	return list, err
})

// MapChunks fills an empty reservation with new memory.
func MapChunks(chunks *cuda.Chunks, device int, exportable bool) {
	const n = cuda.ChunkGranularity
	for range chunks.Size / n {
		check(chunks.Append(n, func(addr uint64) error { return Driver().CreateChunk(device, addr, n, exportable) }))
	}
}

// Free frees what Allocate returned.
var Free = Command("free", func(h *Host, l memreg.List) error {
	h.frees[l.Descs[0].Addr]()
	delete(h.frees, l.Descs[0].Addr)
	return nil
})

// Register calls RegisterMem.
var Register = Command("register", func(h *Host, l memreg.List) error { return h.RegisterMem(l) })

// Deregister calls DeregisterMem.
var Deregister = Command("deregister", func(h *Host, l memreg.List) error {
	return Within(Patience/2, func(ctx context.Context) error { return h.DeregisterMem(ctx, l) })
})

// Content is a pattern, perhaps with parts of another copied in.
type Content struct {
	Seed, From uint64
	Moves      []rawmem.Move
}

// Bytes generates the content.
func (c Content) Bytes() rawmem.Content {
	return rawmem.Overlay(rawmem.Pattern(c.Seed), rawmem.Pattern(c.From), c.Moves)
}

// ContentArgs is one descriptor and its content.
type ContentArgs struct {
	List    memreg.List
	Content Content
}

// Fill writes content over memory.
var Fill = Command("fill", func(h *Host, a ContentArgs) error {
	if h.storage != nil {
		return h.fillStorage(a)
	}
	return rawmem.Fill(a.List.Kind, a.List.Descs[0], a.Content.Bytes())
})

// Compare fails, naming the first wrong byte, unless memory holds the content.
var Compare = Command("compare", func(h *Host, a ContentArgs) error {
	if h.storage != nil {
		return h.compareStorage(a)
	}
	return rawmem.Check(a.List.Kind, a.List.Descs[0], a.Content.Bytes())
})

// GetMD calls GetLocalMD.
var GetMD = Define("get metadata", func(h *Host, _ none) ([]byte, error) { return h.GetLocalMD() })

// GetPartialMD calls GetLocalPartialMD.
var GetPartialMD = Define("get partial metadata", func(h *Host, l memreg.List) ([]byte, error) { return h.GetLocalPartialMD(l) })

// LoadMD calls LoadRemoteMD.
var LoadMD = Define("load metadata", func(h *Host, blob []byte) (string, error) { return h.LoadRemoteMD(blob) })

// Addrs lists the agent's TCP addresses.
var Addrs = Define("addresses", func(h *Host, _ none) ([]string, error) { return h.Addrs(), nil })

// Connect calls MakeConnection.
var Connect = Command("connect", func(h *Host, peer string) error { return h.MakeConnection(context.Background(), peer) })

// Fence calls FencePeer.
var Fence = Command("fence", func(h *Host, peer string) error { return h.FencePeer(context.Background(), peer) })

// PostArgs describes a request. An empty Notif sends none.
type PostArgs struct {
	Op            xfer.Op
	Local, Remote memreg.List
	Peer, Notif   string
}

// Post returns a number for the request.
var Post = Define("post", func(h *Host, a PostArgs) (int, error) {
	var notif []byte
	if a.Notif != "" {
		notif = []byte(a.Notif)
	}
	req, err := h.CreateXferReq(a.Op, a.Local, a.Remote, a.Peer, xfer.WithNotif(notif))
	if err != nil {
		return 0, err
	}
	h.Requests = append(h.Requests, req)
	return len(h.Requests) - 1, h.PostXferReq(req)
})

// Wait returns the path and outcome of the request that Post gave that number.
var Wait = Define("wait", func(h *Host, i int) (xfer.Path, error) {
	err := Within(Patience/2, h.Requests[i].Wait)
	return h.Requests[i].Path(), err
})

// Notify sends Msg to the peer that From names.
var Notify = Command("notify", func(h *Host, n xfer.Notif) error { return h.GenNotif(n.From, n.Msg) })

// GetNotifs returns the notifications that have arrived.
var GetNotifs = Define("get notifications", func(h *Host, _ none) ([]xfer.Notif, error) { return h.GetNotifs(), nil })

// WaitNotifs returns that many notifications.
var WaitNotifs = Define("wait for notifications", func(h *Host, n int) (notes []xfer.Notif, err error) {
	err = Within(Patience/2, func(ctx context.Context) error {
		for len(notes) < n {
			note, err := h.WaitNotif(ctx)
			if err != nil {
				return err
			}
			notes = append(notes, note)
		}
		return nil
	})
	return notes, err
})

// Logged returns all that the node's agents have logged.
var Logged = Define("log", func(h *Host, _ none) (string, error) { return h.log.String(), nil })

// AwaitThenCompare compares memory as soon as a notification arrives.
var AwaitThenCompare = Command("await then compare", func(h *Host, a ContentArgs) error {
	if _, err := WaitNotifs.Run(h, 1); err != nil {
		return err
	}
	_, err := Compare.Run(h, a)
	return err
})
