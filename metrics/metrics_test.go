package metrics_test

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/metrics"
	"github.com/ferryxfer/ferry/xfer"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestCountsOutliveThePeer(t *testing.T) {
	config := agent.Config{Listen: "127.0.0.1:0"}
	a, b := must(agent.New("a", config)), must(agent.New("b\"}\n", config))
	defer a.Close()
	local, remote := must(a.RegisterBytes(make([]byte, 100))), must(b.RegisterBytes(make([]byte, 100)))
	req := must(a.CreateXferReq(xfer.Read, local, remote, must(a.LoadRemoteMD(must(b.GetLocalMD())))))
	for range 3 {
		require.NoError(t, a.PostXferReq(req))
		require.NoError(t, req.Wait(t.Context()))
	}
	require.NoError(t, b.Close())
	for must(a.WaitEvent(t.Context())).Kind != xfer.PeerDown {
		t.Log("up")
	}
	require.ErrorIs(t, a.PostXferReq(req), xfer.ErrPeerDown)
	require.NoError(t, a.InvalidateRemoteMD(b.Name()))

	collector := metrics.NewCollector(a)
	require.Empty(t, must(testutil.CollectAndLint(collector)))
	require.NoError(t, testutil.CollectAndCompare(collector, strings.NewReader(`
# HELP ferry_bytes_total Bytes of the requests that succeeded.
# TYPE ferry_bytes_total counter
ferry_bytes_total{agent="a",backend="shm",peer="b\"}\n"} 300
# HELP ferry_errors_total Requests that failed.
# TYPE ferry_errors_total counter
ferry_errors_total{agent="a",backend="",kind="peer_down",peer="b\"}\n"} 1
`), "ferry_bytes_total", "ferry_errors_total"))

	var counted uint64
	for _, tally := range a.Stats() {
		for _, n := range tally.Latency {
			counted += n
		}
	}
	require.EqualValues(t, 3, counted)
}
