package stats

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/xfer"
)

func TestRunsOfOneNameShareAnAccount(t *testing.T) {
	var l Ledger
	first, second := l.Open("peer"), l.Open("peer")
	l.Release(first)
	second.Succeeded("tcp", 10, time.Microsecond, false)
	second.Succeeded("tcp", 20, time.Hour, true)
	second.Failed("tcp", xfer.Errorf(xfer.ErrPeerDown, "%w", xfer.ErrTimeout))
	l.Release(second)
	l.Release(l.Open("unused"))
	want := Tally{
		Peer: "peer", Backend: "tcp", Requests: 2, Bytes: 30, Fallbacks: 1, Time: time.Hour + time.Microsecond,
		Latency: [26]uint64{0: 1, 25: 1}, Errors: map[string]uint64{"peer_down": 1},
	}
	require.Equal(t, []Tally{want}, l.All())
	clear(l.All()[0].Errors)
	assert.Equal(t, []Tally{want}, l.All(), "All returns copies")
	assert.Len(t, l.accounts, 1)
}

func TestChurnIsBoundedAndLosesNoCount(t *testing.T) {
	const peers = 3 * xfer.MaxPeers
	var l Ledger
	for i := range peers {
		a := l.Open(fmt.Sprint(i))
		a.Succeeded("tcp", 2, 0, false)
		a.Failed("tcp", xfer.ErrStale)
		l.Release(a)
	}
	var sum [4]uint64
	for _, tally := range l.All() {
		sum = [4]uint64{sum[0] + tally.Requests, sum[1] + tally.Bytes, sum[2] + tally.Latency[0], sum[3] + tally.Errors["stale"]}
	}
	assert.Equal(t, [4]uint64{peers, 2 * peers, peers, peers}, sum)
	assert.LessOrEqual(t, len(l.accounts), xfer.MaxPeers+1)
}
