// Bandwidth sweeps transfer sizes between two agents, with no settings, and
// prints the rate and the path. It uses a GPU if there is one.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/bits"
	"math/rand/v2"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/docker/go-units"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func main() {
	limit := flag.String("max", "4GiB", "the largest transfer")
	flag.Parse()
	log.SetFlags(0)
	size, err := units.RAMInBytes(*limit)
	if err != nil || size < 8 {
		log.Fatalf("-max %q: give a size of at least 8 bytes, such as 64M", *limit)
	}
	check(run(context.Background(), uint64(size)))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func run(ctx context.Context, limit uint64) error {
	config := agent.Config{Listen: "127.0.0.1:0"} // both agents are here
	sender, receiver := must(agent.New("sender", config)), must(agent.New("receiver", config))
	source := allocate(ctx, sender, receiver, limit)
	size := source.Descs[0].Len

	// The metadata can travel by any means.
	peer := must(sender.LoadRemoteMD(must(receiver.GetLocalMD())))
	destination := must(sender.RemoteList(peer, "inbox"))

	// Host memory is the way in and out of a buffer that may be on the GPU.
	sample, echo := make([]byte, min(size, 16<<20)), make([]byte, min(size, 16<<20))
	must(rand.NewChaCha8([32]byte{}).Read(sample))
	sampleList, echoList := must(sender.RegisterBytes(sample)), must(sender.RegisterBytes(echo))
	move := func(op xfer.Op, local, remote memreg.List, peer string) *agent.Request {
		req := must(sender.CreateXferReq(op, local, remote, peer))
		check(sender.PostXferReq(req))
		check(req.Wait(ctx))
		return req
	}
	for at := uint64(0); at < size; at += uint64(len(sample)) {
		n := min(size-at, uint64(len(sample)))
		move(xfer.Write, sampleList.Slice(0, n), source.Slice(at, n), sender.Name())
	}

	fmt.Printf("%v, from one agent to another\n%9s %12s %9s  %s\n", source.Kind, "size", "time", "GB/s", "path")
	for n := uint64(8); ; n = min(8*n, size) {
		req := move(xfer.Write, source.Slice(0, n), destination.Slice(0, n), peer)
		posts, start := 0, time.Now()
		for ; time.Since(start) < 50*time.Millisecond; posts++ {
			check(sender.PostXferReq(req))
			check(req.Wait(ctx))
		}
		each := time.Since(start) / time.Duration(posts)
		fmt.Printf("%9s %9.2f µs %9.2f  %v\n", units.BytesSize(float64(n)), float64(each)/1e3, float64(n)/float64(each), req.Path())
		check(sender.ReleaseXferReq(req))

		// Read back the last stretch that was written.
		at := (n - 1) / uint64(len(sample)) * uint64(len(sample))
		move(xfer.Read, echoList.Slice(0, n-at), destination.Slice(at, n-at), peer)
		if !bytes.Equal(echo[:n-at], sample[:n-at]) {
			return errors.New("the wrong bytes arrived")
		}
		if n == size {
			return errors.Join(sender.Close(), receiver.Close())
		}
	}
}

// allocate gives each agent the largest buffer that fits, on the GPU if there is
// one, and returns the sender's.
func allocate(ctx context.Context, sender, receiver *agent.Agent, size uint64) memreg.List {
	for ; ; size /= 2 {
		source, err := sender.Alloc(memreg.VRAM, size)
		if errors.Is(err, xfer.ErrNotSupported) {
			size = min(size, hostMemory()/4)
			must(receiver.RegisterBytes(hugePages(size), agent.WithLabel("inbox")))
			return must(sender.RegisterBytes(hugePages(size)))
		}
		if err == nil {
			if _, err = receiver.Alloc(memreg.VRAM, size, agent.WithLabel("inbox")); err == nil {
				return source.List
			}
			check(sender.Free(ctx, source))
		}
		if size < 16 {
			log.Fatal(err)
		}
	}
}

// hugePages is like make, but gigabytes of it are much quicker to touch.
func hugePages(size uint64) []byte {
	buf := must(syscall.Mmap(-1, 0, int(size), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	_ = syscall.Madvise(buf, syscall.MADV_HUGEPAGE) // only a hint
	return buf
}

// hostMemory is the power of two below what is free, within any container's limit.
func hostMemory() uint64 {
	var info syscall.Sysinfo_t
	check(syscall.Sysinfo(&info))
	free := info.Freeram * uint64(info.Unit)
	if text, err := os.ReadFile("/sys/fs/cgroup/memory.max"); err == nil {
		if limit, err := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 64); err == nil {
			free = min(free, limit)
		}
	}
	return 1 << (bits.Len64(free) - 1)
}
