package ucx

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/topo"
)

func TestUCXsTCPRunsOnlyByNameAndOnLoopback(t *testing.T) {
	card := []topo.NIC{{Name: "mlx5_0:1"}}
	for _, c := range []struct {
		named    []string
		nics     []topo.NIC
		tls      string
		emulated bool
	}{
		{nil, nil, "tcp", false}, {nil, card, "tcp", false}, {nil, card, "ALL", false}, {nil, card, "^sm", false},
		{[]string{"ucx"}, card, "", false}, {[]string{"ucx"}, card, "rc,tcp", false}, {[]string{"ucx"}, card, "tcp", true},
		{[]string{"ucx"}, nil, "", true}, {[]string{"ucx", "tcp"}, nil, "", false}, {[]string{"ucx", "tcp"}, nil, "all", false},
		{[]string{"ucx", "tcp"}, nil, "tcp", true},
	} {
		getenv := func(name string) string { return map[string]string{"UCX_TLS": c.tls, "UCX_NET_DEVICES": "eth0"}[name] }
		assert.Equal(t, c.emulated, emulates(c.named, c.nics, getenv), c)
		if s := settings("1.22.0", c.emulated, c.nics, getenv); c.emulated {
			assert.Equal(t, "lo", s["NET_DEVICES"], c)
		} else {
			assert.Equal(t, "^sm,self,cuda_ipc,tcp", s["TLS"], c)
		}
	}
	assert.NotContains(t, settings("1.22.0", false, card, func(string) string { return "rc_verbs,ud_verbs" }), "TLS", "the environment stands")
}

func TestNearestNICsAreUsedUnlessTheEnvironmentChooses(t *testing.T) {
	nics := []topo.NIC{{Name: "mlx5_0:1"}, {Name: "mlx5_1:1"}, {Name: "mlx5_2:1"}}
	s := settings("1.22.0", false, nics[1:], func(string) string { return "" })
	assert.Equal(t, "mlx5_1:1,mlx5_2:1", s["NET_DEVICES"])
	assert.Equal(t, "2", s["MAX_RMA_RAILS"])
	assert.NotContains(t, settings("1.22.0", false, nics[1:], func(string) string { return "set" }), "NET_DEVICES")
}
