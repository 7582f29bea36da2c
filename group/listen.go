package group

import (
	"context"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// listenAddr is rank 0's MetadataListen for Config.Addr. It keeps the host only if
// that is localhost or a literal address of this machine. A name may resolve
// differently here and for the others: Debian maps a host's own to 127.0.1.1. Any
// other address is a NAT's or a service's. Without a host, the agent takes that of its Listen.
func listenAddr(addr string) string {
	host, port, err := net.SplitHostPort(addr)
	if err != nil { // it is empty, or the agent reports it
		return addr
	}
	name := strings.TrimSuffix(strings.ToLower(host), ".")
	if name == "localhost" || strings.HasSuffix(name, ".localhost") {
		return addr
	}
	if ip, err := netip.ParseAddr(host); err == nil && isLocal(ip) {
		return addr
	}
	return ":" + port
}

func isLocal(ip netip.Addr) bool {
	if ip = ip.Unmap(); ip.IsLoopback() || ip.IsUnspecified() {
		return true
	}
	addrs, err := net.InterfaceAddrs()
	return err != nil || slices.ContainsFunc(addrs, func(a net.Addr) bool { // if in doubt, open no more than was named
		prefix, ok := a.(*net.IPNet)
		return ok && prefix.IP.Equal(ip.AsSlice())
	})
}

// forwardLocalAddrs is for a metadata listener that Listen has confined to one
// address. The name in addr may resolve to other addresses of this machine, which
// is where the ranks beside rank 0 dial. Until ctx ends, those lead to the listener too.
func (g *Group) forwardLocalAddrs(ctx context.Context, addr string) {
	bound, err := netip.ParseAddrPort(g.agent.MetadataAddr())
	if err != nil || bound.Addr().IsUnspecified() {
		return
	}
	host, _, _ := net.SplitHostPort(addr)
	ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // only the other ranks have to know the name
	for _, ip := range ips {
		if ip = ip.Unmap(); ip == bound.Addr() || ip.IsUnspecified() || !isLocal(ip) {
			continue
		}
		l, err := nofork.Listen("tcp", netip.AddrPortFrom(ip, bound.Port()).String())
		if err != nil {
			continue // a rank that dials there is reported as missing
		}
		context.AfterFunc(ctx, func() { _ = l.Close() }) // Accept reports it
		g.running.Go(func() {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				g.running.Go(func() { forward(ctx, c, bound.String()) })
			}
		})
	}
}

// forward relays a connection, which is authenticated and encrypted end to end.
// It ignores errors, since the rank that dialled tries again.
func forward(ctx context.Context, from net.Conn, addr string) {
	defer from.Close()
	to, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return
	}
	defer to.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, ends := range [][2]net.Conn{{to, from}, {from, to}} {
		go func() {
			_, _ = io.Copy(ends[0], ends[1])
			cancel()
		}()
	}
	<-ctx.Done()
}
