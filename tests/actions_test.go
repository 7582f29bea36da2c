package tests

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

type lockedBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}

// config is agent.Config without its logger, which cannot travel.
type config struct {
	Listen, SocketDir   string
	Advertise, Backends []string
	Plaintext, Strict   bool
	Timeout             time.Duration
	StagingBytes        uint64
}

func configOf(c agent.Config) config {
	return config{c.Listen, c.SocketDir, c.Advertise, c.Backends, c.Plaintext, c.Strict, c.Timeout, c.StagingBytes}
}

type startArgs struct {
	Name   string
	Config config
}

var start = command("start", func(h *host, a startArgs) (err error) {
	c := a.Config
	if h.frees == nil {
		h.frees = map[uint64]func(){}
	}
	h.Agent, err = agent.New(a.Name, agent.Config{
		Listen: c.Listen, SocketDir: c.SocketDir, Advertise: c.Advertise, Backends: c.Backends, Plaintext: c.Plaintext,
		Strict: c.Strict, Timeout: c.Timeout, StagingBytes: c.StagingBytes, Logger: slog.New(slog.NewTextHandler(&h.log, nil)),
	})
	return err
})

var closeAgent = command("close", func(h *host, _ none) error { return h.Close() })

var shutDown = command("shut down", func(h *host, _ none) error {
	if h.Agent != nil {
		if err := h.Close(); err != nil {
			return err
		}
	}
	for _, free := range h.frees {
		free()
	}
	clear(h.frees)
	if fake != nil {
		return fake.Fault()
	}
	return nil
})

// source is where memory comes from.
type source int

const (
	plain      source = iota // mmap or cuMemAlloc
	fromAlloc                // Agent.Alloc
	vmm                      // 2 MiB chunks
	privateVMM               // chunks that cannot be exported
)

type allocArgs struct {
	Kind   memreg.Kind
	Size   uint64
	Device int
	Source source
}

// allocate registers nothing, unless the memory comes from Agent.Alloc.
var allocate = define("allocate", func(h *host, a allocArgs) (list memreg.List, err error) {
	free := func() {}
	switch a.Source {
	case plain:
		list, free, err = rawmem.Alloc(a.Kind, a.Size, a.Device)
	case fromAlloc:
		var buf *agent.Buffer
		if buf, err = h.Alloc(a.Kind, a.Size, agent.OnDevice(a.Device)); err == nil {
			list, free = buf.List, func() { _ = h.Free(context.Background(), buf) } // unless Close has
		}
	default:
		const n = cuda.ChunkGranularity
		chunks := must(cuda.ReserveChunks(driver(), a.Device, (a.Size+n-1)/n*n))
		for range chunks.Size / n {
			check(chunks.Append(n, func(addr uint64) error { return driver().CreateChunk(a.Device, addr, n, a.Source == vmm) }))
		}
		list, free = memreg.List{Kind: memreg.VRAM, Descs: []memreg.Desc{{Addr: chunks.Addr, Len: a.Size, Device: a.Device}}}, chunks.Free
	}
	if err == nil {
		h.frees[list.Descs[0].Addr] = free
	}
	return list, err
})

var free = command("free", func(h *host, l memreg.List) error {
	h.frees[l.Descs[0].Addr]()
	delete(h.frees, l.Descs[0].Addr)
	return nil
})

var register = command("register", func(h *host, l memreg.List) error { return h.RegisterMem(l) })

func within(d time.Duration, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return f(ctx)
}

var deregister = command("deregister", func(h *host, l memreg.List) error {
	return within(patience/2, func(ctx context.Context) error { return h.DeregisterMem(ctx, l) })
})

// content is a pattern, perhaps with parts of another copied in.
type content struct {
	Seed, From uint64
	Moves      []rawmem.Move
}

func (c content) bytes() rawmem.Content {
	return rawmem.Overlay(rawmem.Pattern(c.Seed), rawmem.Pattern(c.From), c.Moves)
}

type contentArgs struct {
	List    memreg.List
	Content content
}

var fill = command("fill", func(_ *host, a contentArgs) error {
	return rawmem.Fill(a.List.Kind, a.List.Descs[0], a.Content.bytes())
})

var compare = command("compare", func(_ *host, a contentArgs) error {
	return rawmem.Check(a.List.Kind, a.List.Descs[0], a.Content.bytes())
})

var getMD = define("get metadata", func(h *host, _ none) ([]byte, error) { return h.GetLocalMD() })

var getPartialMD = define("get partial metadata", func(h *host, l memreg.List) ([]byte, error) { return h.GetLocalPartialMD(l) })

var loadMD = define("load metadata", func(h *host, blob []byte) (string, error) { return h.LoadRemoteMD(blob) })

var addrs = define("addresses", func(h *host, _ none) ([]string, error) { return h.Addrs(), nil })

var connect = command("connect", func(h *host, peer string) error { return h.MakeConnection(context.Background(), peer) })

var fence = command("fence", func(h *host, peer string) error { return h.FencePeer(context.Background(), peer) })

type postArgs struct {
	Op            xfer.Op
	Local, Remote memreg.List
	Peer, Notif   string
}

// post returns a number for the request.
var post = define("post", func(h *host, a postArgs) (int, error) {
	var notif []byte
	if a.Notif != "" {
		notif = []byte(a.Notif)
	}
	req, err := h.CreateXferReq(a.Op, a.Local, a.Remote, a.Peer, xfer.WithNotif(notif))
	if err != nil {
		return 0, err
	}
	h.requests = append(h.requests, req)
	return len(h.requests) - 1, h.PostXferReq(req)
})

var wait = define("wait", func(h *host, i int) (xfer.Path, error) {
	err := within(patience/2, h.requests[i].Wait)
	return h.requests[i].Path(), err
})

var notify = command("notify", func(h *host, n xfer.Notif) error { return h.GenNotif(n.From, n.Msg) })

var getNotifs = define("get notifications", func(h *host, _ none) ([]xfer.Notif, error) { return h.GetNotifs(), nil })

// waitNotifs returns that many notifications.
var waitNotifs = define("wait for notifications", func(h *host, n int) (notes []xfer.Notif, err error) {
	err = within(patience/2, func(ctx context.Context) error {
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

var logged = define("log", func(h *host, _ none) (string, error) { return h.log.String(), nil })

// usage is what a process holds.
type usage struct {
	Files, Goroutines, Threads, Mappings, SharedMappings int
	Heap                                                 uint64
}

var cpuTime = define("CPU time", func(*host, none) (time.Duration, error) {
	var r syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &r)
	return time.Duration(r.Utime.Nano() + r.Stime.Nano()), err
})

var measure = define("measure", func(*host, none) (usage, error) {
	runtime.GC()
	debug.FreeOSMemory()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	files, err1 := os.ReadDir("/proc/self/fd")
	threads, err2 := os.ReadDir("/proc/self/task")
	maps, err3 := os.ReadFile("/proc/self/maps")
	return usage{
		Files: len(files), Goroutines: runtime.NumGoroutine(), Threads: len(threads), Heap: stats.HeapAlloc + stats.StackInuse,
		Mappings: bytes.Count(maps, []byte("\n")), SharedMappings: strings.Count(string(maps), "memfd:ferry"),
	}, errors.Join(err1, err2, err3)
})
