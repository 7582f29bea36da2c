//go:build cgo

package ucx

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/topo"
)

func TestUCXsTCPIsUsedOnlyByName(t *testing.T) {
	nics := []topo.NIC{{Name: "mlx5_0:1"}, {Name: "mlx5_1:1"}}
	tls := func(named bool, nics []topo.NIC, set string) string {
		return settings("1.22.0", named, nics, nics, func(name string) string { return map[string]string{"UCX_TLS": set}[name] })["TLS"]
	}
	for _, set := range []string{"", "all", "rc,tcp", "^sm"} {
		assert.Equal(t, "^sm,self,cuda_ipc,tcp", tls(false, nics, set), set)
	}
	assert.Equal(t, "^sm,self,cuda_ipc,tcp", tls(true, nics, ""))
	assert.Equal(t, "^sm,self,cuda_ipc", tls(true, nil, ""))
	assert.Empty(t, tls(true, nics, "tcp"), "the environment stands")
	assert.Empty(t, tls(false, nics, "rc_verbs,ud_verbs"))
}

func TestNearestNICsAreUsedUnlessTheEnvironmentChooses(t *testing.T) {
	nics := []topo.NIC{{Name: "mlx5_0:1"}, {Name: "mlx5_1:1"}, {Name: "mlx5_2:1"}}
	s := settings("1.22.0", false, nics, nics[1:], func(string) string { return "" })
	assert.Equal(t, "mlx5_1:1,mlx5_2:1", s["NET_DEVICES"])
	assert.Equal(t, "2", s["MAX_RMA_RAILS"])
	assert.NotContains(t, settings("1.22.0", false, nics, nics[1:], func(string) string { return "set" }), "NET_DEVICES")
}
