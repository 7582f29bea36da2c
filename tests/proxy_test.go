package tests

import (
	"net"
	"sync"
	"testing"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
)

// proxy stands between an initiator and a target's listener. It numbers
// connections as they come: the control link is 0, and data lanes follow.
type proxy struct {
	mu      sync.Mutex
	changed sync.Cond
	conns   [][2]net.Conn
	held    func(conn int) bool
	stuck   int                  // directions that are holding bytes back
	pause   time.Duration        // after each 16 KiB
	start   cluster.LockedBuffer // the first reads of each connection
}

func listenLoopback(t testing.TB) net.Listener {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { cluster.CloseAll(l) })
	return l
}

func freeAddr(t testing.TB) string {
	l := listenLoopback(t)
	defer cluster.CloseAll(l)
	return l.Addr().String()
}

// newProxiedPair has its target bind one address and advertise another.
func newProxiedPair(t *testing.T, timeout time.Duration) (*cluster.Pair, *proxy) {
	config := agent.Config{Backends: []string{"tcp"}, Timeout: timeout}
	us := cluster.NewNode(t, "initiator", cluster.Setup{Config: config})
	x, target := newProxiedNode(t, config)
	return cluster.Join(t, cluster.Route{Backend: "tcp"}, us, target), x
}

func newProxiedNode(t *testing.T, config agent.Config) (*proxy, *cluster.Node) {
	return behindProxy(t, "target", cluster.Setup{Config: config, Child: true})
}

func behindProxy(t *testing.T, name string, setup cluster.Setup) (*proxy, *cluster.Node) {
	x, front := new(proxy), listenLoopback(t)
	x.changed.L = &x.mu
	setup.Listen, setup.Advertise = freeAddr(t), []string{front.Addr().String()}
	target := cluster.NewNode(t, name, setup)
	t.Cleanup(func() { x.hold(nil) })
	go func() {
		for near, err := front.Accept(); err == nil; near, err = front.Accept() {
			far, err := net.Dial("tcp", setup.Listen)
			if err != nil {
				cluster.CloseAll(near)
				continue
			}
			x.mu.Lock()
			go x.forward(len(x.conns), near, far)
			go x.forward(len(x.conns), far, near)
			x.conns = append(x.conns, [2]net.Conn{near, far})
			x.mu.Unlock()
		}
	}()
	return x, target
}

func (x *proxy) forward(conn int, from, to net.Conn) {
	defer cluster.CloseAll(from, to)
	for buf, reads := make([]byte, 16*kib), 0; ; reads++ {
		n, err := from.Read(buf)
		if reads < 16 {
			must(x.start.Write(buf[:n]))
		}
		x.mu.Lock()
		for x.stuck++; x.held != nil && x.held(conn); {
			x.changed.Wait()
		}
		x.stuck--
		pause := x.pause
		x.mu.Unlock()
		if _, werr := to.Write(buf[:n]); err != nil || werr != nil {
			return
		}
		time.Sleep(pause)
	}
}

func everything(int) bool     { return true }
func lanes(conn int) bool     { return conn > 0 }
func firstLane(conn int) bool { return conn == 1 }

// present matches the connections that have been made so far.
func (x *proxy) present() func(conn int) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	n := len(x.conns)
	return func(conn int) bool { return conn < n }
}

// hold stalls the matching connections, and lets all others go.
func (x *proxy) hold(match func(conn int) bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.held = match
	x.changed.Broadcast()
}

func (x *proxy) holding() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.stuck > 0
}

func (x *proxy) throttle(pause time.Duration) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.pause = pause
}

// reset breaks the matching connections.
func (x *proxy) reset(match func(conn int) bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for i, ends := range x.conns {
		if match(i) {
			_ = ends[0].(*net.TCPConn).SetLinger(0) // it may be closed already
			cluster.CloseAll(ends[0], ends[1])
		}
	}
}
