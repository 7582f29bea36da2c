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
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

var hostRoute = route{backend: "shm"}

func TestDefaultHostPaths(t *testing.T) {
	small, large := scattered(1, 4*mib, 512, 4096, fixed(512)), scattered(1, 4*mib, 64*kib, 40, fixed(60*kib))
	for _, c := range []struct {
		route
		spans     []span
		mechanism string
	}{
		{hostRoute, large, "process_vm_writev"},
		{hostRoute, small, "packed through shared memory"},
		{route{backend: "shm", source: fromAlloc}, small, "memcpy to mapped memory"},
		{route{backend: "shm", inProcess: true}, small, "memcpy within the process"},
	} {
		p := newPair(t, c.route, allBackends)
		local, remote := p.buffers(4 * mib)
		assert.Equal(t, xfer.Path{Backend: "shm", Mechanism: c.mechanism, Reason: "the fastest route for this memory"},
			p.move(xfer.Write, local, remote, c.spans))
	}
}

// The call to the target goes over a socket pair, outside ferry.
func TestNeverTorn(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		p := newPair(t, r)
		const size = 2_400_000
		first, remote := p.buffers(size)
		second := registered(p.us, allocArgs{Kind: r.local, Size: size})
		sources := []*buffer{first, second}
		requests := []*agent.Request{p.create(xfer.Write, first, remote, whole(first)), p.create(xfer.Write, second, remote, whole(first))}
		for i := range scaled(1000) {
			p.run(requests[i%2])
			remote.requireCopyOf(sources[i%2].seed)
		}
	})
}

func TestSourceIsFreeOnSuccess(t *testing.T) {
	eachRoute(t, faultRoutes(), func(t *testing.T, r route) {
		p := newPair(t, r)
		local, remote := p.buffers(uint64(scaled(1024)) * mib)
		sent := local.seed
		p.run(p.create(xfer.Write, local, remote, whole(local)))
		fill.on(p.us, contentArgs{local.Slice(local.size()-mib, mib), content{}}) // the last to leave goes first
		local.refill()
		remote.requireCopyOf(sent)
	})
}

// denyCrossProcessCalls does what container profiles and Yama do.
var denyCrossProcessCalls = command("deny", func(*host, none) error {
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
func moveFrom(op xfer.Op, local, remote *buffer, spans []span) xfer.Path {
	n := local.node
	n.t.Helper()
	loadMD.on(n, getMD.on(remote.node, none{}))
	l, r := lists(local, remote, spans)
	path := wait.on(n, post.on(n, postArgs{Op: op, Local: l, Remote: r, Peer: remote.node.name}))
	requireMoved(op, local, remote, spans)
	return path
}

func TestCrossProcessCallsDenied(t *testing.T) {
	for _, late := range []bool{false, true} {
		target, initiator := newNode(t, "target", setup{}), newNode(t, "initiator", setup{child: true})
		local, remote := registered(initiator, allocArgs{Size: 4 * mib}), registered(target, allocArgs{Size: 4 * mib})
		if late { // the route was good when it was chosen
			assert.Equal(t, "process_vm_writev", moveFrom(xfer.Write, local, remote, whole(local)).Mechanism)
		}
		denyCrossProcessCalls.on(initiator, none{})
		for _, op := range bothOps {
			path := moveFrom(op, local, remote, whole(local))
			assert.Equal(t, "shm: packed through shared memory", path.Backend+": "+path.Mechanism)
			assert.Contains(t, path.Reason, "is denied (operation not permitted)")
		}
		assert.Contains(t, logged.on(initiator, none{}), "is denied")
		shared := registered(target, allocArgs{Size: 4 * mib, Source: fromAlloc})
		assert.False(t, moveFrom(xfer.Write, local, shared, whole(local)).Fallback)
	}
}

func TestShortGPUCopyWithCrossProcessCallsDenied(t *testing.T) {
	for _, late := range []bool{false, true} {
		target, initiator := newNode(t, "target", setup{}), newNode(t, "initiator", setup{child: true})
		local, remote := registered(initiator, allocArgs{Kind: vram, Size: 4 * kib}), registered(target, allocArgs{Size: 4 * kib})
		if late {
			assert.Contains(t, moveFrom(xfer.Read, local, remote, whole(local)).Mechanism, "process_vm_readv")
		}
		denyCrossProcessCalls.on(initiator, none{})
		for _, op := range bothOps {
			path := moveFrom(op, local, remote, whole(local))
			assert.Equal(t, "staged copy through pinned host memory", path.Mechanism)
			assert.False(t, path.Fallback)
		}
	}
}

var getPID = define("PID", func(*host, none) (int, error) { return os.Getpid(), nil })

// mapAt gives two processes memory at one address, where a confusion of them would go unnoticed by the kernel.
var mapAt = define("map at", func(h *host, d memreg.Desc) (memreg.List, error) {
	must(unix.MmapPtr(-1, 0, hostmem.Pointer(d.Addr), uintptr(d.Len), unix.PROT_READ|unix.PROT_WRITE,
		unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE))
	list := memreg.List{Descs: []memreg.Desc{d}}
	return list, h.RegisterMem(list)
})

func TestBothArePID1(t *testing.T) {
	var buffers []*buffer
	for _, name := range []string{"initiator", "target"} {
		n := newNode(t, name, setup{clone: syscall.CLONE_NEWPID})
		require.Equal(t, 1, getPID.on(n, none{}))
		b := &buffer{List: mapAt.on(n, memreg.Desc{Addr: 0x5500_0000_0000, Len: mib}), node: n}
		b.refill()
		buffers = append(buffers, b)
	}
	local := registered(buffers[0].node, allocArgs{Size: mib})
	for _, op := range bothOps {
		path := moveFrom(op, local, buffers[1], whole(local))
		assert.Equal(t, "packed through shared memory", path.Mechanism)
		assert.Contains(t, path.Reason, "another PID namespace")
	}
	buffers[0].requireUntouched()
}

var protect = command("protect", func(_ *host, l memreg.List) error {
	return unix.Mprotect(hostmem.Bytes(l.Descs[0].Addr, l.Descs[0].Len), unix.PROT_READ)
})

func TestReadOnlyMemoryIsAnErrorNotACrash(t *testing.T) {
	eachRoute(t, []route{hostRoute, {backend: "shm", inProcess: true}, {backend: "tcp"}}, func(t *testing.T, r route) {
		p := newPair(t, r)
		local, remote := p.buffers(mib)
		protect.on(p.target, remote.List)
		for _, spans := range [][]span{{{0, 0, 8}}, whole(local), scattered(1, mib, 512, 1024, fixed(500))} {
			requireTyped(t, p.outcome(p.create(xfer.Write, local, remote, spans)), xfer.ErrFault, "read-only")
			p.move(xfer.Read, local, remote, spans)
		}
	})
}
