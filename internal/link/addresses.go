package link

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// addresses is where peers can reach a TCP listener. For one that is bound to
// every interface, that changes as interfaces come and go.
type addresses struct {
	own []string // by which this process reaches the listener

	mu   sync.Mutex
	list []string
	port uint16 // 0 if list is fixed
	// changes is a netlink socket that turns readable when an address changes, or
	// -1. Listing the interfaces for every blob of metadata would cost 100 times as much.
	changes int
}

func newAddresses(bound netip.AddrPort, advertise []string) (a *addresses, err error) {
	bound = netip.AddrPortFrom(bound.Addr().Unmap(), bound.Port())
	a = &addresses{list: []string{bound.String()}, changes: -1}
	if bound.Addr().IsUnspecified() {
		if len(advertise) == 0 {
			a.port, a.changes = bound.Port(), watchAddresses()
		}
		if a.list, err = assigned(bound.Port()); err != nil {
			return a, fmt.Errorf("cannot list this host's addresses, so listen on one: %w", err)
		}
	}
	if a.own = a.list[max(0, len(a.list)-2):]; len(advertise) > 0 {
		a.list = nil
	}
	for _, addr := range advertise {
		if _, _, err := net.SplitHostPort(addr); err != nil {
			addr = net.JoinHostPort(strings.Trim(addr, "[]"), fmt.Sprint(bound.Port()))
		}
		a.list = append(a.list, addr)
	}
	return a, nil
}

func watchAddresses() int {
	defer nofork.Hold()()
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_ROUTE)
	if err == nil && unix.Bind(fd, &unix.SockaddrNetlink{Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR}) != nil {
		_ = unix.Close(fd) // nothing was written
		return -1
	}
	nofork.Mark(fd)
	return fd
}

func (a *addresses) current() (list []string, changed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.port == 0 || !a.mayHaveChanged() {
		return a.list, false
	}
	if list, err := assigned(a.port); err == nil && !slices.Equal(list, a.list) {
		a.list, changed = list, true
	}
	return a.list, changed
}

// mayHaveChanged discards the kernel's messages, and reports whether there were any.
func (a *addresses) mayHaveChanged() bool {
	var head [1]byte
	for messages := 0; ; messages++ {
		if _, err := unix.Read(a.changes, head[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return messages > 0 || !errors.Is(err, unix.EAGAIN)
		}
	}
}

func (a *addresses) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	_ = unix.Close(a.changes) // nothing was written
	a.port, a.changes = 0, -1
}

// assigned lists the addresses of all interfaces, with loopback last.
func assigned(port uint16) ([]string, error) {
	all, err := net.InterfaceAddrs()
	var ips []netip.Addr
	for _, a := range all {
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
		addrs[i] = netip.AddrPortFrom(ip, port).String()
	}
	return addrs, err
}
