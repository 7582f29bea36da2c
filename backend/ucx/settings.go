//go:build cgo

package ucx

import (
	"slices"
	"strings"

	"github.com/ferryxfer/ferry/internal/topo"
)

// settings decides UCX's transports and devices. The environment overrides the
// devices, and for an agent that names the backend, the transports too.
func settings(version string, named bool, nics, nearest []topo.NIC, getenv func(string) string) map[string]string {
	// One host is for the other backends, and these transports cannot report a dead peer.
	const notUsed = "^sm,self,cuda_ipc"
	s := map[string]string{"RNDV_THRESH": "inf"} // or peer error handling rules out zero-copy TCP
	if tls := getenv("UCX_TLS"); tls == "" || !named && slices.ContainsFunc(strings.Split(tls, ","), mayOpenTCP) {
		s["TLS"], s["WARN_INVALID_CONFIG"] = notUsed+",tcp", "n" // it would warn of excluding what it lacks
		if named && len(nics) == 0 {
			s["TLS"] = notUsed
		}
	}
	if named && len(nics) == 0 && getenv("UCX_TCP_TX_SEG_SIZE") == "" && version >= "1.22" { // older ones spell it otherwise
		// An emulated get takes a system call for each segment. This is the most that any peer receives.
		s["TCP_TX_SEG_SIZE"] = "64K"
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
