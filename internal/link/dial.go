package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// Target is an agent to dial.
type Target struct {
	ID    ID
	Token Token
}

// Dial connects and authenticates.
func (id *Identity) Dial(ctx context.Context, network, addr string, t Target) (*Conn, error) {
	dialer := net.Dialer{KeepAlive: -1} // the control link has heartbeats
	sock, err := dialer.DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	c, err := id.Client(ctx, sock, t.ID, t.Token)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", addr, err)
	}
	return c, nil
}

// dialErrors holds the failure of each address that DialAny tried, likeliest first.
type dialErrors []error

func (e dialErrors) Unwrap() []error { return e }

func (e dialErrors) Error() string {
	const shown = 3
	var parts []string
	for _, err := range e[:min(len(e), shown)] {
		parts = append(parts, err.Error())
	}
	if len(e) > shown {
		parts = append(parts, fmt.Sprintf("and %d more addresses", len(e)-shown))
	}
	return strings.Join(parts, "; ")
}

// DialAny returns the first of the TCP addresses to authenticate. It tries them
// in order, in waves that grow fourfold, so that a host with hundreds of
// unreachable addresses costs a tenth of a second rather than a timeout each.
func (id *Identity) DialAny(ctx context.Context, addrs []string, t Target) (*Conn, error) {
	if len(addrs) == 0 {
		return nil, errors.New("it advertises no TCP address")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	errs := make(dialErrors, len(addrs))
	results := make(chan *Conn, len(addrs))
	var winner *Conn
	for started, ended, wave := 0, 0, 1; ended < started || winner == nil && started < len(addrs); {
		var nextWave <-chan time.Time
		if winner == nil && started < len(addrs) {
			for end := min(started+wave, len(addrs)); started < end; started++ {
				go func(i int) {
					var c *Conn
					c, errs[i] = id.Dial(ctx, "tcp", addrs[i], t)
					results <- c
				}(started)
			}
			wave, nextWave = 4*wave, time.After(25*time.Millisecond)
		}
		select {
		case <-nextWave:
		case c := <-results:
			ended++
			if c != nil && winner != nil {
				c.Close()
			} else if c != nil {
				winner = c
				cancel()
			}
		}
	}
	if winner == nil {
		return nil, errs
	}
	return winner, nil
}

// Addresses lists where peers can reach a listener. For one that is bound to
// every interface that is all their addresses, with loopback last.
func Addresses(l net.Listener) ([]string, error) {
	bound := l.Addr().(*net.TCPAddr).AddrPort()
	if !bound.Addr().Unmap().IsUnspecified() {
		return []string{l.Addr().String()}, nil
	}
	assigned, err := net.InterfaceAddrs()
	if err != nil {
		return nil, err
	}
	var ips []netip.Addr
	for _, a := range assigned {
		p, err := netip.ParsePrefix(a.String())
		if ip := p.Addr(); err == nil && !ip.IsLinkLocalUnicast() {
			ips = append(ips, ip)
		}
	}
	rank := func(ip netip.Addr) int {
		if ip.IsLoopback() {
			return 1000 + ip.BitLen()
		}
		return ip.BitLen()
	}
	slices.SortStableFunc(ips, func(a, b netip.Addr) int { return rank(a) - rank(b) })
	addrs := make([]string, len(ips))
	for i, ip := range ips {
		addrs[i] = netip.AddrPortFrom(ip, bound.Port()).String()
	}
	return addrs, nil
}
