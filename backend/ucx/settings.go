package ucx

import (
	"slices"
	"strings"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/topo"
)

// emulates reports whether UCX's own TCP is to stand in for RDMA. That transport
// admits anyone and checks no addresses, so it only ever runs on loopback, and
// only for an agent that names the backend. Either UCX_TLS asks for it and for no
// other, or the host has no RDMA device and the agent has no tcp backend.
func emulates(named []string, nics []topo.NIC, getenv func(string) string) bool {
	if !slices.Contains(named, Name) {
		return false
	}
	transports := strings.Split(getenv("UCX_TLS"), ",")
	if len(nics) > 0 {
		return slices.Equal(transports, []string{"tcp"})
	}
	return !slices.Contains(named, "tcp") || slices.Contains(transports, "tcp")
}

const errNoDevice = backend.Expected("this host has no active RDMA device")

// settings decides UCX's transports and devices. For RDMA the environment
// overrides both, as long as it cannot open a TCP port.
func settings(version string, emulated bool, nearest []topo.NIC, getenv func(string) string) map[string]string {
	// One host is for the other backends, and these transports cannot report a dead peer.
	const notUsed = "^sm,self,cuda_ipc"
	s := map[string]string{
		"RNDV_THRESH":         "inf", // or peer error handling rules out zero-copy TCP
		"WARN_INVALID_CONFIG": "n",   // it would warn of excluding what it lacks
	}
	if emulated {
		s["TLS"], s["NET_DEVICES"] = notUsed, "lo"
		if getenv("UCX_TCP_TX_SEG_SIZE") == "" && version >= "1.22" { // older ones spell it otherwise
			// An emulated get takes a system call for each segment. This is the most that any peer receives.
			s["TCP_TX_SEG_SIZE"] = "64K"
		}
		return s
	}
	if tls := getenv("UCX_TLS"); tls == "" || slices.ContainsFunc(strings.Split(strings.ToLower(tls), ","), mayOpenTCP) {
		s["TLS"] = notUsed + ",tcp"
	}
	if getenv("UCX_NET_DEVICES") == "" && len(nearest) > 0 {
		var names []string
		for _, nic := range nearest {
			names = append(names, nic.Name)
		}
		s["NET_DEVICES"] = strings.Join(names, ",")
	}
	if getenv("UCX_MAX_RMA_RAILS") == "" && len(nearest) > 1 {
		s["MAX_RMA_RAILS"] = "2"
	}
	return s
}

func mayOpenTCP(transport string) bool {
	return strings.Contains(transport, "tcp") || transport == "all" || strings.HasPrefix(transport, "^")
}
