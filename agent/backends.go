package agent

import (
	"errors"
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/backend/nvlink"
	"github.com/ferryxfer/ferry/backend/shm"
	"github.com/ferryxfer/ferry/backend/tcp"
	"github.com/ferryxfer/ferry/backend/ucx"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// driver is an entry in the list of backends.
type driver struct {
	name string
	new  func(*backend.Host) backend.Backend
	// oneHost backends need the control link to be a Unix socket.
	oneHost bool
	// probe, if set, says why the backend cannot run here. Named means that
	// Config.Backends asks for it, which makes that an error.
	probe func(named bool) error
}

// drivers is in order of speed.
var drivers = []driver{
	{name: nvlink.Name, new: nvlink.New, oneHost: true, probe: func(named bool) (err error) {
		if named { // otherwise CUDA, which is slow to start, waits for the first VRAM
			_, err = cuda.Open()
		}
		return err
	}},
	{name: shm.Name, new: shm.New, oneHost: true},
	{name: ucx.Name, new: ucx.New, probe: ucx.Probe},
	{name: tcp.Name, new: tcp.New},
}

// instance is a backend of one agent. One that is off still offers its routes,
// so that Path can say why they were not used.
type instance struct {
	driver
	backend.Backend
	off error
}

func (a *Agent) startBackends() error {
	for _, d := range drivers {
		b := instance{driver: d, Backend: d.new(a.host)}
		named := slices.Contains(a.config.Backends, d.name)
		if !named && len(a.config.Backends) > 0 {
			b.off = backend.Expected("left out of Config.Backends")
		} else if d.probe != nil {
			b.off = d.probe(named)
		}
		a.backends = append(a.backends, b)
		if b.off == nil {
			a.card.Backends = append(a.card.Backends, d.name)
		} else if named {
			return xfer.Errorf(xfer.ErrNotSupported, "backend %s: %w", d.name, b.off)
		}
	}
	return nil
}

// Backends lists the backends that the agent uses, fastest first.
func (a *Agent) Backends() []string { return slices.Clone(a.card.Backends) }

// uses reports whether card has a backend for one host, or one for many.
func uses(card *metadata.Card, oneHost bool) bool {
	return slices.ContainsFunc(drivers, func(d driver) bool {
		return d.oneHost == oneHost && slices.Contains(card.Backends, d.name)
	})
}

// whyNotLocal explains a control link that runs over TCP.
func (a *Agent) whyNotLocal(card *metadata.Card) error {
	if card.Host != a.card.Host {
		return backend.Expected("the peer is on another host")
	}
	return errors.New("the peer is on this host, but runs as another user or in another network namespace; " +
		"containers can share a directory through FERRY_SOCKET_DIR")
}

// whyOff says why b cannot be used with a peer, or returns nil.
func (b *instance) whyOff(card *metadata.Card, notLocal error) error {
	switch {
	case b.off != nil:
		return b.off
	case !slices.Contains(card.Backends, b.name):
		return backend.Expected("the peer does not use it")
	case b.oneHost:
		return notLocal
	}
	return nil
}
