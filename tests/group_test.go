package tests

import (
	"context"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/group"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// joined is a child's part in a group.
var joined *group.Group

type joinArgs struct {
	Rank, Size int
	Addr       string
	Config     cluster.Config
}

var joinGroup = cluster.Command("join", func(_ *cluster.Host, a joinArgs) (err error) {
	joined, err = group.Join(context.Background(), group.Config{Rank: a.Rank, Size: a.Size, Addr: a.Addr, Timeout: cluster.Patience,
		Agent: agent.Config{Backends: a.Config.Backends, Timeout: a.Config.Timeout, Secret: "a secret for these tests"}})
	return err
})

var barrier = cluster.Command("barrier", func(*cluster.Host, none) error { return joined.Barrier(context.Background()) })

func inEach(nodes []*cluster.Node, f func(rank int, n *cluster.Node)) {
	var wg sync.WaitGroup
	for rank, n := range nodes {
		wg.Go(func() { f(rank, n) })
	}
	wg.Wait()
}

func newGroup(t *testing.T, size int, c agent.Config) (nodes []*cluster.Node) {
	for rank := range size {
		nodes = append(nodes, cluster.Spawn(t, strconv.Itoa(rank), cluster.Setup{Child: true}))
	}
	addr := freeAddr(t)
	inEach(nodes, func(rank int, n *cluster.Node) {
		assert.NoError(t, joinGroup.Err(n, joinArgs{rank, size, addr, cluster.Config(c)}))
	})
	return nodes
}

func TestARankThatDiesIsNamed(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		for _, end := range []func(*cluster.Node){(*cluster.Node).Kill, (*cluster.Node).Stop} {
			nodes := newGroup(t, 4, agent.Config{Backends: []string{backend}, Timeout: 2 * brief})
			inEach(nodes, func(rank int, n *cluster.Node) {
				if rank == 2 {
					settle()
					end(n)
				} else {
					cluster.RequireTyped(t, barrier.Err(n, none{}), xfer.ErrPeerDown, "group: rank 2: ")
				}
			})
		}
	}
}

// broadcastSymmetric returns this member's buffer and the root's, as it maps them.
var broadcastSymmetric = cluster.Define("broadcast", func(h *cluster.Host, _ none) (lists [2]memreg.List, err error) {
	b := must(joined.Alloc(vram, 3*mib, joined.Rank()%min(2, len(cluster.Driver().Devices()))))
	must(cluster.Fill.Run(h, cluster.ContentArgs{List: b.List, Content: cluster.Content{Seed: uint64(joined.Rank())}}))
	symmetric, err := joined.Rendezvous(context.Background(), b.List)
	if err != nil {
		return lists, err
	}
	_, err = symmetric.Broadcast(context.Background(), 1, 0)
	return [2]memreg.List{b.List, {Kind: vram, Descs: []memreg.Desc{{Addr: symmetric.Peer(1), Len: 3 * mib, Device: b.Descs[0].Device}}}}, err
})

func TestPeerPointersOutliveThePeer(t *testing.T) {
	nodes := newGroup(t, 2, agent.Config{})
	var lists [2][2]memreg.List
	inEach(nodes, func(rank int, n *cluster.Node) { lists[rank] = broadcastSymmetric.On(n, none{}) })
	nodes[1].Kill()
	cluster.RequireTyped(t, barrier.Err(nodes[0], none{}), xfer.ErrPeerDown, "rank 1")
	for _, list := range lists[0] {
		cluster.Compare.On(nodes[0], cluster.ContentArgs{List: list, Content: cluster.Content{Seed: 1}})
	}
}
