package group

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/xfer"
)

// MaxSize is the most members of a group.
const MaxSize = 1024

// Config says which group to join, and as whom.
type Config struct {
	Rank, Size int
	// Addr is the "host:port" at which the others reach rank 0. They need its
	// Agent.Secret. If it is empty they meet in Agent.Directory.
	//
	// Rank 0 listens only at that host if it is localhost or a literal address of its
	// machine. Otherwise it listens at the host of Agent.Listen, by default every interface.
	Addr string
	// Name tells groups apart. The default is "group".
	Name string
	// Timeout bounds Join and each wait whose context has no deadline. The default is a minute.
	Timeout time.Duration
	Agent   agent.Config
}

// Join returns once every member has called it, and each is connected to all the others.
func Join(ctx context.Context, c Config) (*Group, error) {
	if c.Size < 1 || c.Size > MaxSize || c.Rank < 0 || c.Rank >= c.Size {
		return nil, &RankError{c.Rank, xfer.Errorf(xfer.ErrInvalid, "a size of %d: it must be 1 to %d, and above the rank", c.Size, MaxSize)}
	}
	g := &Group{
		rank: c.Rank, ranks: map[string]int{}, timeout: cmp.Or(c.Timeout, time.Minute), wake: make(chan struct{}, 1),
		queues: map[key]*queue{}, posted: map[uint64]*Op{}, peers: make([]peerState, c.Size), buffers: map[*Buffer]struct{}{},
	}
	for rank := range c.Size {
		g.names = append(g.names, fmt.Sprintf("%s/%d", cmp.Or(c.Name, "group"), rank))
		g.ranks[g.names[rank]] = rank
	}
	if c.Rank == 0 {
		c.Agent.MetadataListen = listenAddr(c.Addr)
	}
	var err error
	if g.agent, err = agent.New(g.names[g.rank], c.Agent); err != nil {
		return nil, &RankError{c.Rank, err}
	}
	g.ctx, g.stop = context.WithCancel(context.Background())
	ctx, cancel := g.bounded(ctx)
	if c.Rank == 0 && c.Agent.MetadataListen != c.Addr {
		g.running.Go(func() { g.forwardLocalAddrs(ctx, c.Addr) })
	}
	err = g.connectMembers(ctx, c.Addr)
	cancel()
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func (g *Group) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, g.timeout)
}

func expired(ctx context.Context, format string, args ...any) error {
	if errors.Is(ctx.Err(), context.Canceled) {
		return xfer.Errorf(xfer.ErrCanceled, format, args...)
	}
	return xfer.Errorf(xfer.ErrTimeout, format, args...)
}

func (g *Group) connectMembers(ctx context.Context, addr string) error {
	blob, err := g.agent.GetLocalMD()
	if err != nil {
		return g.abort(g.rank, err)
	}
	var early []xfer.Notif
	if g.rank == 0 {
		err = g.admitMembers(ctx, addr, blob)
	} else {
		early, err = g.requestAdmission(ctx, addr, blob)
	}
	if err != nil {
		return err
	}
	g.handle(early...)
	g.running.Go(g.background)
	g.running.Go(g.watchPeers)

	// Connecting now makes the first exchange as quick as any, and lets each member notice any death.
	var connecting sync.WaitGroup
	for rank := g.rank + 1; rank < g.Size(); rank++ {
		connecting.Go(func() {
			if err := g.agent.MakeConnection(ctx, g.names[rank]); err != nil {
				_ = g.abort(rank, err) // the barrier returns it
			}
		})
	}
	connecting.Wait()
	return g.Barrier(ctx)
}

func notJoined(ctx context.Context, missing []int) error {
	return expired(ctx, "it has not joined; the missing ranks are %v", missing)
}

var errDuplicateRank = xfer.Errorf(xfer.ErrInvalid, "two processes have this rank")

// admitMembers is rank 0's part of joining. It collects every member's metadata, and sends all of it to each.
func (g *Group) admitMembers(ctx context.Context, addr string, own []byte) error {
	if addr == "" {
		if err := g.agent.SendLocalMD(ctx, ""); err != nil {
			return g.abort(0, err)
		}
	}
	blobs, missing := map[int][]byte{0: own}, []int{}
	for rank := 1; rank < g.Size(); rank++ {
		missing = append(missing, rank)
	}
	for len(missing) > 0 {
		// Keep the members told which ranks are missing, for the error of any that times out first.
		brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		note, err := g.agent.WaitNotif(brief)
		cancel()
		hello, _ := decodeControl(note.Msg) // anything else has no size
		switch rank, known := g.ranks[note.From]; {
		case ctx.Err() != nil:
			return g.abort(missing[0], notJoined(ctx, missing))
		case note.From == "":
			g.announce(control{Missing: missing})
		case err != nil:
			return g.abort(rank, err)
		case hello.Failure != nil:
			return g.abort(hello.Failure.Rank, hello.Failure)
		case hello.Size != g.Size() || !known:
			err = xfer.Errorf(xfer.ErrMismatch, "it joined with a size of %d, and rank 0 with %d", hello.Size, g.Size())
			_ = g.agent.GenNotif(note.From, control{Failure: newFailure(hello.Rank, err)}.encode()) // it may be outside the group
			return g.abort(hello.Rank, err)
		case blobs[rank] != nil:
			return g.abort(rank, errDuplicateRank)
		default:
			if _, err := g.agent.LoadRemoteMD(hello.Blob); errors.Is(err, xfer.ErrStale) { // a newer process of that rank has connected
				return g.abort(rank, errDuplicateRank)
			} else if err != nil {
				return g.abort(rank, err)
			}
			blobs[rank], missing = hello.Blob, slices.DeleteFunc(missing, func(r int) bool { return r == rank })
		}
	}
	for rank := range g.Size() {
		g.announce(control{Blob: blobs[rank], Rank: rank})
	}
	return nil
}

// requestAdmission sends this member's metadata to rank 0, and loads everyone's. It
// returns the messages that came meanwhile from members that finished earlier.
func (g *Group) requestAdmission(ctx context.Context, addr string, own []byte) (early []xfer.Notif, err error) {
	// A directory may still have the rank 0 of a run that crashed.
	for err = xfer.ErrPeerDown; errors.Is(err, xfer.ErrPeerDown) && ctx.Err() == nil; {
		if err = g.agent.FetchRemoteMD(ctx, g.names[0], addr, ""); err == nil {
			if err = g.agent.MakeConnection(ctx, g.names[0]); err != nil {
				time.Sleep(100 * time.Millisecond)
			}
		}
	}
	if err == nil {
		err = g.agent.GenNotif(g.names[0], control{Blob: own, Rank: g.rank, Size: g.Size()}.encode())
	}
	for loaded, missing := 0, []int{0}; err == nil && loaded < g.Size(); {
		var note xfer.Notif
		note, err = g.agent.WaitNotif(ctx)
		switch c, _ := decodeControl(note.Msg); {
		case ctx.Err() != nil:
			return nil, g.abort(missing[0], notJoined(ctx, missing))
		case err != nil:
			return nil, g.abort(g.ranks[note.From], err)
		case c.Failure != nil:
			return nil, g.abort(c.Failure.Rank, c.Failure)
		case note.From != g.names[0]:
			early = append(early, note)
		case len(c.Missing) > 0:
			missing = c.Missing
		default:
			_, err = g.agent.LoadRemoteMD(c.Blob)
			loaded++
		}
	}
	if err != nil {
		return nil, g.abort(0, err)
	}
	return early, nil
}
