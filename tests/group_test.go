package tests

import (
	"context"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/group"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// joined is a child's part in a group.
var joined *group.Group

type joinArgs struct {
	Rank, Size int
	Addr       string
	Config     config
}

var joinGroup = command("join", func(_ *host, a joinArgs) (err error) {
	joined, err = group.Join(context.Background(), group.Config{Rank: a.Rank, Size: a.Size, Addr: a.Addr, Timeout: patience,
		Agent: agent.Config{Backends: a.Config.Backends, Timeout: a.Config.Timeout, Secret: "a secret for these tests"}})
	return err
})

var barrier = command("barrier", func(*host, none) error { return joined.Barrier(context.Background()) })

func inEach(nodes []*node, f func(rank int, n *node)) {
	var wg sync.WaitGroup
	for rank, n := range nodes {
		wg.Go(func() { f(rank, n) })
	}
	wg.Wait()
}

func newGroup(t *testing.T, size int, c config) (nodes []*node) {
	for rank := range size {
		nodes = append(nodes, spawn(t, strconv.Itoa(rank), setup{child: true}))
	}
	addr := freeAddr(t)
	inEach(nodes, func(rank int, n *node) { assert.NoError(t, joinGroup.err(n, joinArgs{rank, size, addr, c})) })
	return nodes
}

func TestARankThatDiesIsNamed(t *testing.T) {
	for _, backend := range []string{"shm", "tcp"} {
		for _, end := range []func(*node){(*node).kill, (*node).stop} {
			nodes := newGroup(t, 4, config{Backends: []string{backend}, Timeout: 2 * brief})
			inEach(nodes, func(rank int, n *node) {
				if rank == 2 {
					settle()
					end(n)
				} else {
					requireTyped(t, barrier.err(n, none{}), xfer.ErrPeerDown, "group: rank 2: ")
				}
			})
		}
	}
}

// broadcastSymmetric returns this member's buffer and the root's, as it maps them.
var broadcastSymmetric = define("broadcast", func(h *host, _ none) (lists [2]memreg.List, err error) {
	b := must(joined.Alloc(vram, 3*mib, joined.Rank()%min(2, len(driver().Devices()))))
	must(fill.run(h, contentArgs{b.List, content{Seed: uint64(joined.Rank())}}))
	symmetric, err := joined.Rendezvous(context.Background(), b.List)
	if err != nil {
		return lists, err
	}
	_, err = symmetric.Broadcast(context.Background(), 1, 0)
	return [2]memreg.List{b.List, {Kind: vram, Descs: []memreg.Desc{{Addr: symmetric.Peer(1), Len: 3 * mib, Device: b.Descs[0].Device}}}}, err
})

func TestPeerPointersOutliveThePeer(t *testing.T) {
	nodes := newGroup(t, 2, config{})
	var lists [2][2]memreg.List
	inEach(nodes, func(rank int, n *node) { lists[rank] = broadcastSymmetric.on(n, none{}) })
	nodes[1].kill()
	requireTyped(t, barrier.err(nodes[0], none{}), xfer.ErrPeerDown, "rank 1")
	for _, list := range lists[0] {
		compare.on(nodes[0], contentArgs{list, content{Seed: 1}})
	}
}
