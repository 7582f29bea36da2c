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
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/discovery"
	"github.com/ferryxfer/ferry/internal/gate"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/mail"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Agent is one end of ferry's transfers.
type Agent struct {
	config   Config
	id       *link.Identity
	card     metadata.Card
	socket   string
	addrs    []string // as advertised
	dialSelf []string
	host     *backend.Host
	backends []instance

	latestMD  atomic.Pointer[encodedMD]
	memory    memory
	peers     peers
	inbox     *mail.Inbox
	events    events
	directory *discovery.Directory
	files     sync.Map // from ShareFile, by name
	// shared is the identity of all who have the secret.
	shared       func() (*link.Identity, error)
	metadataAddr string
	links        atomic.Uint64 // numbers the control links that this agent decides on

	// calls is entered by the methods that Close must wait for.
	calls gate.Gate
	// ctx ends when the agent stops connecting, and lastCall when it stops
	// waiting for its peers to say goodbye.
	ctx, lastCall     context.Context
	stop, stopWaiting context.CancelFunc
	background        sync.WaitGroup
	closeOnce         sync.Once
	closeErr          error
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
	id, err := link.NewIdentity()
	if err != nil {
		return nil, xfer.Errorf(xfer.ErrNotSupported, "%w", err)
	}
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, xfer.Errorf(xfer.ErrNotSupported, "cannot identify this host: %w", err)
	}
	a := &Agent{
		config: config, id: id, inbox: mail.NewInbox(), host: backend.NewHost(config.Timeout, config.Backends, config.StagingBytes),
		card: metadata.Card{
			Name: name, Incarnation: id.ID, Started: time.Now().UnixNano(),
			Host: strings.TrimSpace(string(bootID)), Process: processID,
		},
	}
	a.ctx, a.stop = context.WithCancel(context.Background())
	a.lastCall, a.stopWaiting = context.WithCancel(context.Background())
	a.shared, a.memory.changed = sync.OnceValues(config.sharedIdentity), make(chan struct{}, 1)
	a.directory = discovery.NewDirectory(config.Directory, &a.card, config.Timeout, discoverable{a})
	a.memory.init()
	a.peers.init()
	if err = a.startBackends(); err == nil {
		err = a.listen()
	}
	if err == nil {
		err = a.listenForErrands()
	}
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	return a, nil
}

// Name is the name given to New.
func (a *Agent) Name() string { return a.card.Name }

// farewell is how long Close waits for notifications to leave, and then for peers to let go.
const farewell = 2 * time.Second

// Close cancels the agent's requests, sends its remaining notifications, and
// frees all that it has, including memory from Alloc.
//
// If a stopped peer on this host can still touch registered memory, Close fails
// with ErrHeld and names it. That memory must then not be reused.
func (a *Agent) Close() error {
	a.closeOnce.Do(func() { a.closeErr = wrap("close", "", a.close()) })
	return a.closeErr
}

func (a *Agent) close() error {
	a.calls.Close()
	peers := a.peers.all()
	var requests aborted
	for _, p := range peers {
		requests = append(requests, p.abort(xfer.ErrClosed, nil)...)
	}
	requests.wait()
	flushing, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	for _, p := range peers {
		_ = p.box.Flush(flushing) // what stays behind is logged below
	}
	a.stop()
	defer time.AfterFunc(farewell, a.stopWaiting).Stop()
	defer a.stopWaiting()
	a.calls.Shut()
	a.directory.Stop()
	a.background.Wait()

	for _, p := range peers {
		if n := p.box.Unsent(); n > 0 {
			a.config.Logger.Warn("ferry: closed with notifications unsent", "peer", p.card.Name, "count", n)
		}
	}
	if a.config.Directory != nil { // last, so that those who notice find us gone
		ctx, cancel := context.WithTimeout(context.Background(), farewell)
		defer cancel()
		a.directory.Release(ctx)
	}
	holders := a.releaseMemory()
	for _, b := range a.backends {
		b.Close()
	}
	a.host.Close()
	a.inbox.Close(xfer.ErrClosed)
	a.events.close()
	if len(holders) > 0 {
		return xfer.Errorf(xfer.ErrHeld, "by %s, which did not answer", strings.Join(holders, ", "))
	}
	return nil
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

// bounded returns a context that also ends when the agent closes and, unless
// ctx has a deadline of its own, after d. Its cause wraps a sentinel.
func (a *Agent) bounded(ctx context.Context, d time.Duration) (context.Context, func()) {
	out, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	stops := []func() bool{
		context.AfterFunc(ctx, func() { cancel(contextError(ctx)) }),
		context.AfterFunc(a.ctx, func() { cancel(xfer.ErrClosed) }),
	}
	if _, has := ctx.Deadline(); !has {
		stops = append(stops, time.AfterFunc(d, func() { cancel(xfer.Errorf(xfer.ErrTimeout, "after %v", d)) }).Stop)
	}
	return out, func() {
		for _, stop := range stops {
			stop()
		}
		cancel(nil)
	}
}

// contextError adds the matching sentinel to an ended context's error.
func contextError(ctx context.Context) error {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("%w: %w", xfer.ErrTimeout, ctx.Err())
	}
	return fmt.Errorf("%w: %w", xfer.ErrCanceled, ctx.Err())
}
