package tests

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/hostmem"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

var (
	soakTransfers = flag.Int("transfers", 20000, "the least transfers of TestModel, over all its routes")
	soakKills     = flag.Int("kills", 40, "and the least kills")
	soakSeed      = flag.Uint64("seed", 1, "its seed")
)

// TestModel runs random operations and faults on three agents, and holds their
// memory to a plain model. The first agent lives throughout, and must not grow.
func TestModel(t *testing.T) {
	routes := faultRoutes()
	var transfers, kills int
	eachRoute(t, routes, func(t *testing.T, r cluster.Route) {
		w := &world{t: t, route: r, rng: rand.New(rand.NewPCG(*soakSeed, uint64(slices.Index(routes, r))))}
		wantTransfers, wantKills := *soakTransfers/len(routes)+1, *soakKills/len(routes)+1
		if testing.Short() {
			wantTransfers, wantKills = wantTransfers/4, 1
		}
		w.killEvery = wantTransfers / wantKills
		for i := range w.members {
			w.members[i] = &member{}
			w.respawn(i)
		}
		w.runUntil(wantTransfers/4, 0)
		before := w.quiesce()
		w.runUntil(wantTransfers, wantKills)
		w.quiesce()
		requireNoGrowth(w.members[0].Node, before)
		transfers, kills = transfers+w.transfers, kills+w.kills
	})
	t.Logf("%d transfers and %d kills", transfers, kills)
}

type world struct {
	t                           *testing.T
	route                       cluster.Route
	rng                         *rand.Rand
	members                     [3]*member
	transfers, kills, killEvery int
	requests                    int
}

type member struct {
	*cluster.Node
	regions []*region
	views   map[*member][]*region // as of the metadata that it last loaded
}

// region is memory and what it must hold. Once deregistered it is still watched, until it is freed.
type region struct {
	*cluster.Buffer
	want []byte
	live bool
}

var snapshot = cluster.Define("snapshot", func(_ *cluster.Host, l memreg.List) ([]byte, error) {
	d := l.Descs[0]
	if l.Kind == dram {
		data := make([]byte, d.Len)
		hostmem.Copy(hostmem.Addr(data), d.Addr, d.Len)
		return data, nil
	}
	data := must(hostmem.Map(d.Len))
	defer hostmem.Unmap(data)
	err := cluster.Driver().Memcpy(d.Device, hostmem.Addr(data), d.Addr, d.Len)
	return bytes.Clone(data), err
})

func pick[T any](w *world, from []T) T { return from[w.rng.IntN(len(from))] }

func (m *member) forget() {
	for _, r := range m.regions {
		r.live = false
	}
	m.regions, m.views = nil, map[*member][]*region{}
}

func (w *world) respawn(i int) {
	w.members[i].forget()
	w.members[i].Node = cluster.NewNode(w.t, strconv.Itoa(i), cluster.Setup{Config: w.route.Config(), Child: true})
}

func (w *world) kill(m *member) {
	m.Kill()
	w.kills++
	w.respawn(slices.Index(w.members[:], m))
}

func (w *world) register(m *member, local bool) *region {
	args := cluster.AllocArgs{Kind: w.route.Remote, Size: 1 + w.rng.Uint64N(2*mib)>>w.rng.IntN(6), Source: w.route.Source}
	if local {
		args.Kind, args.Source = w.route.Local, cluster.Plain
	}
	r := &region{Buffer: cluster.Registered(m.Node, args), want: make([]byte, args.Size), live: true}
	cluster.Content{Seed: r.Seed}.Bytes()(r.want, 0)
	m.regions = append(m.regions, r)
	return r
}

// retire deregisters a region, or frees one that has been.
func (w *world) retire(m *member, r *region) {
	if r.live {
		cluster.Deregister.On(m.Node, r.List)
		r.live = false
		return
	}
	require.True(w.t, bytes.Equal(r.want, snapshot.On(m.Node, r.List)), "deregistered memory changed")
	cluster.Free.On(m.Node, r.List)
	m.regions = slices.DeleteFunc(m.regions, func(other *region) bool { return other == r })
}

func liveOf(regions []*region, kind memreg.Kind) []*region {
	return slices.DeleteFunc(slices.Clone(regions), func(r *region) bool { return !r.live || r.Kind != kind })
}

func (w *world) runUntil(transfers, kills int) {
	for w.transfers < transfers || w.kills < kills {
		order := w.rng.Perm(len(w.members))
		a, b := w.members[order[0]], w.members[order[1]]
		switch n := w.rng.IntN(100); {
		case len(a.regions) > 6 || n < 8 && len(a.regions) > 0:
			w.retire(a, pick(w, a.regions))
		case n < 14:
			w.register(a, n%2 == 0)
		case n < 16 && a != w.members[0]:
			cluster.ShutDown.On(a.Node, none{})
			a.forget()
			a.Start(w.route.Config())
		case n < 40 || len(a.views[b]) == 0:
			if len(liveOf(b.regions, w.route.Remote)) == 0 {
				w.register(b, false)
			}
			cluster.LoadMD.On(a.Node, cluster.GetMD.On(b.Node, none{}))
			a.views[b] = liveOf(b.regions, w.route.Remote)
		default:
			if len(liveOf(a.regions, w.route.Local)) == 0 {
				w.register(a, true)
			}
			w.burst(a, b, pick(w, liveOf(a.regions, w.route.Local)), pick(w, a.views[b]))
		}
	}
}

var invalidateMD = cluster.Command("invalidate", func(h *cluster.Host, peer string) error { return h.InvalidateRemoteMD(peer) })

// quiesce leaves the first agent with no memory and no peers.
func (w *world) quiesce() usage {
	first := w.members[0]
	for len(first.regions) > 0 {
		w.retire(first, first.regions[0])
	}
	for _, m := range w.members[1:] {
		w.kill(m)
		_ = invalidateMD.Err(first.Node, m.Name) // it may not know the name
	}
	clear(first.views)
	settle()
	getEvents.On(first.Node, none{})
	return measure.On(first.Node, none{})
}

// postAll posts requests together, cancels those whose notification ends in "!", and waits for all.
var postAll = cluster.Define("post all", func(h *cluster.Host, all []cluster.PostArgs) ([]cluster.Message, error) {
	requests, errs := make([]*agent.Request, len(all)), make([]error, len(all))
	for i, a := range all {
		if requests[i], errs[i] = h.CreateXferReq(a.Op, a.Local, a.Remote, a.Peer, xfer.WithNotif([]byte(a.Notif))); errs[i] == nil {
			errs[i] = h.PostXferReq(requests[i])
		}
	}
	outcomes := make([]cluster.Message, len(all))
	for i, req := range slices.Backward(requests) {
		if errs[i] == nil {
			if all[i].Notif[len(all[i].Notif)-1] == '!' {
				_ = h.CancelXferReq(req) // Wait says the same
			}
			errs[i] = errors.Join(cluster.Within(cluster.Patience/2, req.Wait), h.ReleaseXferReq(req))
		}
		outcomes[i].SetError(errs[i])
	}
	return outcomes, nil
})

// burst is many requests with separate destinations, and perhaps a fault in their midst.
func (w *world) burst(a, b *member, local, remote *region) {
	op, size := pick(w, cluster.BothOps), min(local.Size(), remote.Size())
	if w.killIsDue() {
		op = interruptible(w.route, op)
	}
	pitch := max(1, size>>w.rng.IntN(11))
	spans := cluster.Scattered(w.rng.Uint64(), size, pitch, int(size/pitch), cluster.UpTo(pitch))
	var all []cluster.PostArgs
	parts := slices.Collect(slices.Chunk(spans, 1+w.rng.IntN(len(spans))>>w.rng.IntN(16)))
	cancels := w.rng.IntN(6) == 0
	for _, part := range parts {
		l, r := cluster.Lists(local.Buffer, remote.Buffer, part)
		w.requests++
		all = append(all, cluster.PostArgs{Op: op, Local: l, Remote: r, Peer: b.Name, Notif: fmt.Sprint(w.requests, map[bool]string{true: "!"}[cancels && w.requests%2 == 0])})
	}

	stale, initiator, target := !remote.live, a.Node, b.Node
	var outcomes []cluster.Message
	var died error
	posted := make(chan struct{})
	go func() {
		defer close(posted)
		outcomes, died = postAll.Try(initiator, all)
	}()
	allowed := w.disturb(a, b, remote)
	<-posted
	if cancels {
		allowed = append(allowed, xfer.ErrCanceled)
	}
	require.True(w.t, died == nil || initiator.Dead, "%v", died)

	// Only a fence makes the outcome of a write that failed final.
	succeeded := map[string]bool{}
	for i, outcome := range outcomes {
		if err := outcome.Err(); err == nil {
			succeeded[all[i].Notif] = true
		} else {
			require.True(w.t, slices.ContainsFunc(allowed, func(e error) bool { return errors.Is(err, e) }), "%v", err)
		}
	}
	if !target.Dead && !stale && len(succeeded) < len(all) {
		cluster.Fence.On(target, initiator.Name)
	}
	w.transfers += len(succeeded)

	// A notification vouches for its data, even if its sender is dead.
	heard := map[string]bool{}
	for start := time.Now(); !target.Dead; time.Sleep(time.Millisecond) {
		for _, note := range cluster.GetNotifs.On(target, none{}) {
			if msg := string(note.Msg); slices.ContainsFunc(all, func(p cluster.PostArgs) bool { return p.Notif == msg }) {
				require.True(w.t, !heard[msg] && (succeeded[msg] || died != nil), "notification %s", msg)
				heard[msg] = true
			}
		}
		if len(heard) >= len(succeeded) || initiator.Dead || stale {
			break
		}
		require.Less(w.t, time.Since(start), cluster.Patience, "notifications are missing")
	}

	from, to := local, remote
	if op == xfer.Read {
		from, to = to, from
	}
	for _, r := range []*region{from, to} {
		if r.Node.Dead || !slices.Contains(a.regions, r) && !slices.Contains(b.regions, r) {
			continue
		}
		got := snapshot.On(r.Node, r.List)
		for i := 0; r == to && i < len(parts); i++ {
			landed := succeeded[all[i].Notif] || heard[all[i].Notif]
			for _, s := range parts[i] {
				if op == xfer.Read {
					s.Local, s.Remote = s.Remote, s.Local
				}
				require.False(w.t, stale && landed && s.Len > 0, "a stale request succeeded")
				source, want := from.want[s.Local:][:s.Len], to.want[s.Remote:][:s.Len]
				if landed {
					copy(want, source)
				}
				for j := 0; !landed && !stale && j < len(source); j++ { // a failed request may have moved any of its bytes
					if got[s.Remote+uint64(j)] == source[j] {
						want[j] = source[j]
					}
				}
			}
		}
		require.True(w.t, bytes.Equal(r.want, got), "the wrong bytes in agent %s after request %d", r.Node.Name, w.requests)
	}
}

func (w *world) killIsDue() bool { return w.kills*w.killEvery < w.transfers }

// disturb may inject a fault, and returns the errors that requests may then end with.
func (w *world) disturb(a, b *member, remote *region) []error {
	if !remote.live {
		return []error{xfer.ErrStale, xfer.ErrPeerDown, xfer.ErrUnknownPeer}
	}
	n, delay := w.rng.IntN(20), time.Duration(w.rng.IntN(2000))*time.Microsecond
	due := w.killIsDue()
	if n < 3 || due {
		time.Sleep(delay)
	}
	switch {
	case due && b != w.members[0] && (n%2 == 0 || a == w.members[0]):
		w.kill(b)
		return []error{xfer.ErrPeerDown, xfer.ErrStale}
	case due:
		w.kill(a)
	case n == 0:
		stopped := pick(w, []*member{a, b})
		stopped.Stop()
		time.Sleep(5 * delay)
		stopped.Resume()
	case n == 1:
		w.retire(b, remote)
		return []error{xfer.ErrStale}
	case n == 2:
		cluster.Fence.On(b.Node, a.Name)
		return []error{xfer.ErrFenced}
	}
	return nil
}
