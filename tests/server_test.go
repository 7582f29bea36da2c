package tests

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// readAll reads the server's only region, which must hold the pattern of a seed.
func readAll(a *agent.Agent, seed uint64) error {
	remote, err := a.RemoteList("server", "")
	if err != nil {
		return err
	}
	got := make([]byte, remote.Descs[0].Len)
	local := must(a.RegisterBytes(got))
	req, err := a.CreateXferReq(xfer.Read, local, remote, "server")
	if err != nil {
		return err
	}
	if err := a.PostXferReq(req); err != nil {
		return err
	}
	if err := cluster.Within(cluster.Patience/2, req.Wait); err != nil {
		return err
	}
	return rawmem.Check(dram, local.Descs[0], rawmem.Pattern(seed))
}

const serverSecret = "a secret for these tests"

type visitArgs struct {
	Name, Addr string
	Seed       uint64
	Stay       bool // until the process is killed
}

// visit has a new agent exchange metadata with the server's listener, and read.
var visit = cluster.Command("visit", func(_ *cluster.Host, v visitArgs) error {
	a, ctx := must(agent.New(v.Name, agent.Config{Backends: []string{"tcp"}, Secret: serverSecret})), context.Background()
	err := cmp.Or(a.SendLocalMD(ctx, v.Addr), a.FetchRemoteMD(ctx, "server", v.Addr, ""))
	if err == nil {
		err = readAll(a, v.Seed)
	}
	if err != nil || !v.Stay {
		return errors.Join(err, a.Close())
	}
	return nil
})

func newServer(t *testing.T) (server *cluster.Node, v visitArgs) {
	v.Addr = freeAddr(t)
	server = cluster.NewNode(t, "server", cluster.Setup{Child: true,
		Config: agent.Config{Backends: []string{"tcp"}, Timeout: brief, MetadataListen: v.Addr, Secret: serverSecret}})
	v.Seed = cluster.Registered(server, cluster.AllocArgs{Size: 4 * kib}).Seed
	return server, v
}

func TestClientsThatHaveGoneGiveUpTheirPlaces(t *testing.T) {
	for name, killed := range map[string]bool{"killed": true, "closed": false} {
		t.Run(name, func(t *testing.T) {
			const places = 16
			server, v := newServer(t)
			loadAbsentPeers.On(server, xfer.MaxPeers-places)
			for batch := range 3 {
				clients := cluster.Spawn(t, "clients", cluster.Setup{Child: true})
				for i := range places - 4 {
					v.Name, v.Stay = fmt.Sprint("client ", batch, "-", i), killed
					cluster.Eventually(t, "a place for "+v.Name, func() bool {
						err := visit.Err(clients, v)
						if err != nil {
							require.ErrorContains(t, err, "4096 peers")
							settle()
						}
						return err == nil
					})
				}
				clients.Kill()
			}
		})
	}
}

func TestServerDoesNotGrowAsClientsComeAndGo(t *testing.T) {
	server, v := newServer(t)
	clients := cluster.Spawn(t, "clients", cluster.Setup{})
	var before usage
	for i := range 8 + scaled(480) {
		if i == 8 {
			before = measure.On(server, none{})
		}
		v.Name = fmt.Sprintf("%1000d", i) // a long name makes each client that is remembered show
		visit.On(clients, v)
		getEvents.On(server, none{})
	}
	requireNoGrowth(server, before)
}

var countNotifs = cluster.Define("count notifications", func(h *cluster.Host, _ none) (n int, _ error) {
	for notes := h.GetNotifs(); len(notes) > 0; notes = h.GetNotifs() {
		n += len(notes)
	}
	return n, nil
})

// The limit of 64 MiB is for all clients together, those that have gone too.
func TestUnreadNotificationsOfManyClients(t *testing.T) {
	config := agent.Config{Backends: []string{"tcp"}, Timeout: brief, Logger: slog.New(slog.DiscardHandler)}
	server := cluster.NewNode(t, "server", cluster.Setup{Config: config, Child: true})
	blob, before := cluster.GetMD.On(server, none{}), measure.On(server, none{})
	var sent, lost atomic.Int64
	for wave := range 4 {
		var clients sync.WaitGroup
		for i := range 12 {
			a := must(agent.New(fmt.Sprint("client ", wave, "-", i), config))
			assert.NoError(t, a.MakeConnection(t.Context(), must(a.LoadRemoteMD(blob))))
			clients.Go(func() {
				for j := range 48 {
					if err := a.GenNotif("server", append(make([]byte, 64*kib), byte(j))); err != nil {
						assert.ErrorIs(t, err, xfer.ErrBacklog)
						break
					}
					sent.Add(1)
				}
				if err := a.Close(); err != nil {
					assert.ErrorIs(t, err, xfer.ErrUnconfirmed)
				}
				lost.Add(int64(must(notifsLost.Run(&cluster.Host{Agent: a}, none{}))))
			})
		}
		clients.Wait()
	}
	assert.Less(t, measure.On(server, none{}).Heap, before.Heap+96*mib)
	assert.GreaterOrEqual(t, int64(countNotifs.On(server, none{}))+lost.Load(), sent.Load(), "each arrived or was reported")
}

var limitFiles = cluster.Command("limit files", func(_ *cluster.Host, n uint64) error {
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: n, Max: n})
})

func TestServerShortOfFilesSaysSo(t *testing.T) {
	const files = 128
	config := agent.Config{Backends: []string{"tcp"}, Timeout: 4 * brief}
	server := cluster.Spawn(t, "server", cluster.Setup{Child: true})
	limitFiles.On(server, files)
	server.Start(config)
	memory, blob := cluster.Registered(server, cluster.AllocArgs{Size: mib}), cluster.GetMD.On(server, none{})
	var clients []*cluster.Node
	arrive := func() error {
		n := cluster.NewNode(t, strconv.Itoa(len(clients)), cluster.Setup{Config: config})
		clients = append(clients, n)
		cluster.LoadMD.On(n, blob)
		return readAll(n.Host.Agent, memory.Seed)
	}

	var err error
	for err == nil && len(clients) < files {
		err = arrive()
	}
	require.ErrorContains(t, err, "open files")
	require.Greater(t, len(clients), 1)
	require.NoError(t, readAll(clients[0].Host.Agent, memory.Seed), "those that it has taken are still served")
	for _, n := range clients {
		n.Close()
	}
	cluster.Eventually(t, "the server to take clients again", func() bool {
		defer func() { clients[len(clients)-1].Close() }()
		return arrive() == nil
	})
}
