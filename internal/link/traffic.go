package link

import (
	"net"

	"golang.org/x/sys/unix"
)

// traffic is a TCP socket's counters.
type traffic struct {
	received uint32 // segments with data, in order or not
	acked    uint64
	backlog  bool // data was waiting for the network
}

// Advanced reports whether data has arrived since the last call, or a backlog of
// ours has shrunk. Acknowledgements alone do not count, since the kernel of a
// stopped process sends them too. One goroutine at a time may call it.
//
// Windowed says that we send only so much before the peer has to answer. Segments in flight are
// then a backlog too: if the whole send buffer is in flight, a blocked writer has nothing unsent.
func (c *Conn) Advanced(windowed bool) (advanced bool) {
	if _, tcp := c.Conn.(*net.TCPConn); !tcp {
		return false
	}
	_ = c.raw().Control(func(fd uintptr) { // a closed socket has not advanced
		if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			now := traffic{info.Data_segs_in, info.Bytes_acked, info.Notsent_bytes > 0 || windowed && info.Unacked > 1}
			advanced, c.last = now.received != c.last.received || c.last.backlog && now.acked != c.last.acked, now
		}
	})
	return advanced
}

// FilesLeft is at most how many more files the process could open when this
// socket was made, since the kernel hands out the lowest free descriptor.
func (c *Conn) FilesLeft() (left, limit uint64) {
	var rlimit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &rlimit) // fails only for a bad pointer
	left = rlimit.Cur
	if raw := c.raw(); raw != nil {
		_ = raw.Control(func(fd uintptr) { left -= min(left, uint64(fd)+1) }) // a closed socket takes none
	}
	return left, rlimit.Cur
}
