package tests

import (
	"os"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

var hostRoute = cluster.Route{Backend: "shm"}

func TestDefaultHostPaths(t *testing.T) {
	small, large := cluster.Scattered(1, 4*mib, 512, 4096, cluster.Fixed(512)), cluster.Scattered(1, 4*mib, 64*kib, 40, cluster.Fixed(60*kib))
	for _, c := range []struct {
		cluster.Route
		spans     []cluster.Span
		mechanism string
	}{
		{hostRoute, large, "process_vm_writev"},
		{hostRoute, small, "packed through shared memory"},
		{cluster.Route{Backend: "shm", Source: cluster.FromAlloc}, small, "memcpy to mapped memory"},
		{cluster.Route{Backend: "shm", InProcess: true}, small, "memcpy within the process"},
	} {
		p := cluster.NewPair(t, c.Route, allBackends)
		local, remote := p.Buffers(4 * mib)
		assert.Equal(t, xfer.Path{Backend: "shm", Mechanism: c.mechanism, Reason: "the fastest route for this memory"},
			p.Move(xfer.Write, local, remote, c.spans))
	}
}

// The call to the target goes over a socket pair, outside ferry.
func TestNeverTorn(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		const size = 2_400_000
		first, remote := p.Buffers(size)
		second := cluster.Registered(p.Us, cluster.AllocArgs{Kind: r.Local, Size: size})
		sources := []*cluster.Buffer{first, second}
		requests := []*agent.Request{p.Create(xfer.Write, first, remote, cluster.Whole(first)), p.Create(xfer.Write, second, remote, cluster.Whole(first))}
		for i := range scaled(1000) {
			p.Run(requests[i%2])
			remote.RequireCopyOf(sources[i%2].Seed)
		}
	})
}

func TestSourceIsFreeOnSuccess(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(uint64(scaled(1024)) * mib)
		sent := local.Seed
		p.Run(p.Create(xfer.Write, local, remote, cluster.Whole(local)))
		cluster.Fill.On(p.Us, cluster.ContentArgs{List: local.Slice(local.Size()-mib, mib), Content: cluster.Content{}}) // the last to leave goes first
		local.Refill()
		remote.RequireCopyOf(sent)
	})
}

// denyCrossProcessCalls does what container profiles and Yama do.
var denyCrossProcessCalls = cluster.Command("deny", func(*cluster.Host, none) error {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}}
	for _, call := range []uint32{unix.SYS_PROCESS_VM_READV, unix.SYS_PROCESS_VM_WRITEV, unix.SYS_PIDFD_GETFD} {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	check(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC,
		uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
})

// moveFrom is pair.move for an initiator in any process.
func moveFrom(op xfer.Op, local, remote *cluster.Buffer, spans []cluster.Span) xfer.Path {
	n := local.Node
	n.T.Helper()
	cluster.LoadMD.On(n, cluster.GetMD.On(remote.Node, none{}))
	l, r := cluster.Lists(local, remote, spans)
	path := cluster.Wait.On(n, cluster.Post.On(n, cluster.PostArgs{Op: op, Local: l, Remote: r, Peer: remote.Node.Name}))
	cluster.RequireMoved(op, local, remote, spans)
	return path
}

func TestCrossProcessCallsDenied(t *testing.T) {
	for _, late := range []bool{false, true} {
		target, initiator := cluster.NewNode(t, "target", cluster.Setup{}), cluster.NewNode(t, "initiator", cluster.Setup{Child: true})
		local, remote := cluster.Registered(initiator, cluster.AllocArgs{Size: 4 * mib}), cluster.Registered(target, cluster.AllocArgs{Size: 4 * mib})
		if late { // the route was good when it was chosen
			assert.Equal(t, "process_vm_writev", moveFrom(xfer.Write, local, remote, cluster.Whole(local)).Mechanism)
		}
		denyCrossProcessCalls.On(initiator, none{})
		for _, op := range cluster.BothOps {
			path := moveFrom(op, local, remote, cluster.Whole(local))
			assert.Equal(t, "shm: packed through shared memory", path.Backend+": "+path.Mechanism)
			assert.Contains(t, path.Reason, "is denied (operation not permitted)")
		}
		assert.Contains(t, cluster.Logged.On(initiator, none{}), "is denied")
		shared := cluster.Registered(target, cluster.AllocArgs{Size: 4 * mib, Source: cluster.FromAlloc})
		assert.False(t, moveFrom(xfer.Write, local, shared, cluster.Whole(local)).Fallback)
	}
}

func TestShortGPUCopyWithCrossProcessCallsDenied(t *testing.T) {
	for _, late := range []bool{false, true} {
		target, initiator := cluster.NewNode(t, "target", cluster.Setup{}), cluster.NewNode(t, "initiator", cluster.Setup{Child: true})
		local, remote := cluster.Registered(initiator, cluster.AllocArgs{Kind: vram, Size: 4 * kib}), cluster.Registered(target, cluster.AllocArgs{Size: 4 * kib})
		if late {
			assert.Contains(t, moveFrom(xfer.Read, local, remote, cluster.Whole(local)).Mechanism, "process_vm_readv")
		}
		denyCrossProcessCalls.On(initiator, none{})
		for _, op := range cluster.BothOps {
			path := moveFrom(op, local, remote, cluster.Whole(local))
			assert.Equal(t, "staged copy through pinned host memory", path.Mechanism)
			assert.False(t, path.Fallback)
		}
	}
}

var getPID = cluster.Define("PID", func(*cluster.Host, none) (int, error) { return os.Getpid(), nil })

// mapAt gives two processes memory at one address, where a confusion of them would go unnoticed by the kernel.
var mapAt = cluster.Define("map at", func(h *cluster.Host, d memreg.Desc) (memreg.List, error) {
	must(unix.MmapPtr(-1, 0, hostmem.Pointer(d.Addr), uintptr(d.Len), unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE))
	list := memreg.List{Descs: []memreg.Desc{d}}
	return list, h.RegisterMem(list)
})

func TestBothArePID1(t *testing.T) {
	var buffers []*cluster.Buffer
	for _, name := range []string{"initiator", "target"} {
		n := cluster.NewNode(t, name, cluster.Setup{Clone: syscall.CLONE_NEWPID})
		require.Equal(t, 1, getPID.On(n, none{}))
		b := &cluster.Buffer{List: mapAt.On(n, memreg.Desc{Addr: 0x5500_0000_0000, Len: mib}), Node: n}
		b.Refill()
		buffers = append(buffers, b)
	}
	local := cluster.Registered(buffers[0].Node, cluster.AllocArgs{Size: mib})
	for _, op := range cluster.BothOps {
		path := moveFrom(op, local, buffers[1], cluster.Whole(local))
		assert.Equal(t, "packed through shared memory", path.Mechanism)
		assert.Contains(t, path.Reason, "another PID namespace")
	}
	buffers[0].RequireUntouched()
}

var protect = cluster.Command("protect", func(_ *cluster.Host, l memreg.List) error {
	return unix.Mprotect(hostmem.Bytes(l.Descs[0].Addr, l.Descs[0].Len), unix.PROT_READ)
})

func TestReadOnlyMemoryIsAnErrorNotACrash(t *testing.T) {
	eachRoute(t, []cluster.Route{hostRoute, {Backend: "shm", InProcess: true}, {Backend: "tcp"}}, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r)
		local, remote := p.Buffers(mib)
		protect.On(p.Target, remote.List)
		for _, spans := range [][]cluster.Span{{{0, 0, 8}}, cluster.Whole(local), cluster.Scattered(1, mib, 512, 1024, cluster.Fixed(500))} {
			cluster.RequireTyped(t, p.Outcome(p.Create(xfer.Write, local, remote, spans)), xfer.ErrFault, "read-only")
			p.Move(xfer.Read, local, remote, spans)
		}
	})
}
