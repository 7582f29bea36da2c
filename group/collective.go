package group

import (
	"context"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// exchange sends to and receives from each rank in the maps, all at once. The
// others depend on it, so even a local mistake fails the group.
func (g *Group) exchange(ctx context.Context, sends, recvs map[int]memreg.List) error {
	var ops []*Op
	for rank, into := range recvs {
		ops = append(ops, g.start(key{rank: rank, tag: tagCollective}, tagCollective, runsOf(into), g.sendOffer))
	}
	for rank, data := range sends {
		ops = append(ops, g.start(key{rank: rank, tag: tagCollective}, tagCollective, runsOf(data), g.matchOp))
	}
	for _, op := range ops {
		if op.ended.Load() && op.err != nil {
			return g.abort(g.rank, op.err.(*RankError).Err) //nolint:errorlint // an operation has no other
		}
	}
	return Wait(ctx, ops...)
}

// partsByRank indexes parts, or is empty if they are not needed. The wrong number fails the group.
func (g *Group) partsByRank(needed bool, parts []memreg.List) map[int]memreg.List {
	all := map[int]memreg.List{}
	if needed && len(parts) != g.Size() {
		_ = g.abort(g.rank, xfer.Errorf(xfer.ErrInvalid, "%d parts, in a group of %d", len(parts), g.Size())) // the operations return it
		parts = make([]memreg.List, 1)
	}
	for rank := 0; needed && rank < len(parts); rank++ {
		all[rank] = parts[rank]
	}
	return all
}

// AllToAllV sends send[i] to rank i, and receives recv[i] from it. The parts may have any sizes.
func (g *Group) AllToAllV(ctx context.Context, send, recv []memreg.List) error {
	return g.exchange(ctx, g.partsByRank(true, send), g.partsByRank(true, recv))
}

// Scatter sends the root's parts[i] to rank i.
func (g *Group) Scatter(ctx context.Context, root int, parts []memreg.List, into memreg.List) error {
	return g.exchange(ctx, g.partsByRank(g.rank == root, parts), map[int]memreg.List{root: into})
}

// Gather brings rank i's data to the root's parts[i].
func (g *Group) Gather(ctx context.Context, root int, data memreg.List, parts []memreg.List) error {
	return g.exchange(ctx, map[int]memreg.List{root: data}, g.partsByRank(g.rank == root, parts))
}

// Broadcast copies the root's data over every other member's.
func (g *Group) Broadcast(ctx context.Context, root int, data memreg.List) error {
	if g.rank != root {
		return g.exchange(ctx, nil, map[int]memreg.List{root: data})
	}
	sends := map[int]memreg.List{}
	for rank := range g.Size() {
		sends[rank] = data
	}
	delete(sends, root)
	return g.exchange(ctx, sends, nil)
}

// Barrier returns once every member has called it.
func (g *Group) Barrier(ctx context.Context) error {
	_, err := g.allGather(ctx, nil)
	return err
}

// allGather hands a few bytes from each member to all. Each waits for each
// directly, so that a timeout names the rank that is late.
func (g *Group) allGather(ctx context.Context, payload []byte) ([][]byte, error) {
	var ops []*Op
	for rank := range g.Size() {
		if rank != g.rank {
			ops = append(ops, g.awaitSignal(rank, tagCollective), g.signal(rank, tagCollective, payload))
		}
	}
	if err := Wait(ctx, ops...); err != nil {
		return nil, err
	}
	all := make([][]byte, g.Size())
	for i := 0; i < len(ops); i += 2 {
		all[ops[i].rank] = ops[i].payload
	}
	all[g.rank] = payload
	return all, nil
}

func (g *Group) signal(rank, tag int, payload []byte) *Op {
	return g.start(key{rank, tag, true}, tag, memreg.Runs{}, func(op *Op) {
		g.sendMessage(rank, append(header(msgSignal, uint64(tag), len(payload)), payload...))
		op.end(g.failure)
	})
}

func (g *Group) awaitSignal(rank, tag int) *Op {
	return g.start(key{rank, tag, true}, tag, memreg.Runs{}, g.matchOp)
}

// Signal lets one WaitSignal of a rank return. It does not block. Work on a
// stream that the rank depends on must have finished first.
func (g *Group) Signal(rank int) error { return g.signal(rank, tagSignal, nil).err }

// WaitSignal returns when a rank has called Signal for this member, once for each such call.
func (g *Group) WaitSignal(ctx context.Context, rank int) error {
	return g.awaitSignal(rank, tagSignal).Wait(ctx)
}
