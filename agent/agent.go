// Package agent is ferry's interface. An Agent registers memory, exchanges
// metadata with its peers, and reads and writes their memory.
//
// Every method is safe from any goroutine. Every error is an *xfer.Error that
// wraps one of package xfer's sentinels.
package agent

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/nvlink"
	"github.com/ferryxfer/ferry/backend/shm"
	"github.com/ferryxfer/ferry/backend/tcp"
	"github.com/ferryxfer/ferry/backend/ucx"
	"github.com/ferryxfer/ferry/internal/discovery"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/request"
	"github.com/ferryxfer/ferry/internal/resources"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/internal/wait"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Agent is one end of ferry's transfers.
type Agent struct {
	config   Config
	card     metadata.Card
	endpoint link.Endpoint
	host     *resources.Host
	backends route.Backends

	regions   *registry.Registry
	peers     *peer.Table
	requests  request.Engine
	direct    *discovery.Direct
	directory *discovery.Directory
	latestMD  atomic.Pointer[encodedMD]
	// addressing makes a change of address and the rise in the metadata's version one step.
	addressing sync.Mutex

	// calls is entered by the methods that Close must wait for. Their waits end with ctx.
	calls     gate.Gate
	ctx       context.Context
	stop      context.CancelFunc
	closeOnce func() error
}

var processID = rand.Text()

// New starts an agent. Peers know it by name, which should be unique among them.
func New(name string, config Config) (*Agent, error) {
	a, err := start(name, config)
	return a, wrap("start agent", "", err)
}

func start(name string, config Config) (*Agent, error) {
	if name == "" || len(name) > xfer.MaxName {
		return nil, xfer.Errorf(xfer.ErrInvalid, "the name has %d bytes; it needs 1 to %d", len(name), xfer.MaxName)
	}
	config, err := config.complete()
	if err != nil {
		return nil, err
	}
	id, err := link.NewIdentity(name)
	if err != nil {
		return nil, xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	}
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, xfer.Errorf(xfer.ErrNotSupported, "cannot identify this host: %w", err)
	}
	a := &Agent{
		config: config, endpoint: link.Endpoint{ID: id}, host: resources.New(config.Timeout, config.StagingBytes),
		direct: discovery.NewDirect(config.Secret, config.SecretFile),
	}
	// In order of speed. An outside backend is there because it is wanted.
	drivers := slices.Concat(config.Drivers, []backend.Driver{nvlink.Driver(a.host), shm.Driver(a.host), ucx.Driver(a.host), tcp.Driver(a.host)})
	if a.backends, err = route.Open(drivers, backend.Env{Timeout: config.Timeout, Named: config.Backends, Log: config.Logger}); err != nil {
		return nil, err
	}
	a.card = metadata.Card{
		Name: name, Incarnation: id.ID, Started: time.Now().UnixNano(),
		Host: strings.TrimSpace(string(bootID)), Process: processID, Backends: a.backends.Names(),
	}
	a.ctx, a.stop = context.WithCancel(context.Background())
	a.closeOnce = sync.OnceValue(a.close)
	a.regions = registry.New(a.ctx, config.Timeout, inspector{a.host.GPUs, a.backends})
	a.peers = peer.NewTable(peer.Config{
		Card: &a.card, Timeout: config.Timeout, Plaintext: config.Plaintext, Log: config.Logger,
		Network: &a.endpoint, Clock: time.AfterFunc, Backends: a.backends, Registry: a.regions,
	})
	a.requests = request.Engine{Registry: a.regions, Storage: a.backends.Storage(config.Logger), GPUs: a.host.GPUs, Strict: config.Strict}
	a.directory = discovery.NewDirectory(config.Directory, &a.card, config.Timeout, discoverable{a})
	if err := a.listen(); err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

func (a *Agent) listen() error {
	c := &a.config
	if a.backends.HasTransport(true) {
		if err := a.endpoint.ListenUnix(c.SocketDir); err != nil {
			return xfer.Errorf(xfer.ErrInvalid, "%w", err)
		}
	}
	if a.backends.HasTransport(false) {
		if err := a.endpoint.ListenTCP(c.Listen, c.Advertise); err != nil {
			return xfer.Errorf(xfer.ErrInvalid, "%w; Config.Listen or FERRY_LISTEN sets the host:port", err)
		}
	}
	a.endpoint.Serve(a.ctx, c.Timeout, c.Logger, a.peers.Accept)
	if c.MetadataListen == "" {
		return nil
	}
	return a.direct.Listen(a.ctx, c.MetadataListen, c.Timeout, c.Logger, a)
}

// Name is the name given to New.
func (a *Agent) Name() string { return a.card.Name }

// Backends lists the backends that the agent uses, fastest first.
func (a *Agent) Backends() []string { return slices.Clone(a.card.Backends) }

// Close cancels the agent's requests, sends its remaining notifications, and
// frees all that it has, including memory from Alloc.
//
// It waits for notifications as long as they advance, and up to 5 s if they do
// not. Those that stay unconfirmed give a NotifsLost event. If their peer may be
// alive, Close also fails with ErrUnconfirmed.
//
// If a stopped peer on this host can still touch registered memory, Close fails
// with ErrHeld and names it. That memory must then not be reused.
func (a *Agent) Close() error { return a.closeOnce() }

// releaseName bounds Close's wait for Config.Directory.
const releaseName = 2 * time.Second

func (a *Agent) close() error {
	a.calls.Close()
	a.peers.Drain()
	a.stop()
	a.calls.Shut()
	a.direct.Wait()
	a.endpoint.Close()
	lost := a.peers.Close()
	a.directory.Stop()
	ctx, cancel := context.WithTimeout(context.Background(), releaseName)
	defer cancel()
	a.directory.Release(ctx) // after the links, so that those who notice find us gone
	held := a.regions.Close()
	a.backends.Close()
	a.host.Close()
	return wrap("close", "", errors.Join(held, lost))
}

// wrap gives err the type that the agent's methods return.
func wrap(op, peer string, err error) error {
	if err == nil {
		return nil
	}
	return &xfer.Error{Op: op, Peer: peer, Err: err}
}

// do runs one of the agent's methods, unless it is closed.
func (a *Agent) do(op, peer string, f func() error) error {
	if !a.calls.Enter() {
		return wrap(op, peer, xfer.ErrClosed)
	}
	defer a.calls.Leave()
	return wrap(op, peer, f())
}

// doWithin is do, for a method that waits. Its context ends with the agent too and, unless ctx has a deadline, after d.
func (a *Agent) doWithin(ctx context.Context, d time.Duration, op, peer string, f func(context.Context) error) error {
	return a.do(op, peer, func() error {
		ctx, cancel := wait.Bounded(ctx, a.ctx, d)
		defer cancel()
		return f(ctx)
	})
}
