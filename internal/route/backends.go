// Package route starts an agent's backends, and selects the route for each request.
package route

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Backend is a driver, as one agent has started it. It has a Transport, a Store, or the reason why it is Off.
type Backend struct {
	backend.Driver
	Transport backend.Backend
	Store     backend.Store
	Off       error
}

// Backends is all of an agent's, fastest first.
type Backends []*Backend

// Open starts the drivers that env names, or all that can run if it names none.
func Open(drivers []backend.Driver, env backend.Env) (all Backends, err error) {
	if err := check(drivers, env.Named); err != nil {
		return nil, xfer.Errorf(xfer.ErrInvalid, "%w", err)
	}
	for _, d := range drivers {
		b, named := &Backend{Driver: d}, slices.Contains(env.Named, d.Name)
		switch {
		case !named && len(env.Named) > 0:
			b.Off = backend.Expected("left out of Config.Backends")
		case d.Open != nil:
			b.Transport, b.Off = d.Open(env)
		default:
			b.Store, b.Off = d.OpenStore(env)
		}
		if b.Off == nil && b.Transport == nil && b.Store == nil {
			b.Off = errors.New("its driver returned nothing")
		}
		if named && b.Off != nil && !isExpected(b.Off) {
			all.Close()
			return nil, xfer.Errorf(xfer.ErrNotSupported, "backend %s: %w", d.Name, b.Off)
		} else if b.Off != nil {
			b.Transport, b.Store = nil, nil
		}
		all = append(all, b)
	}
	return all, nil
}

func check(drivers []backend.Driver, named []string) error {
	var names []string
	owners := map[memreg.Kind]string{}
	for _, d := range drivers {
		switch {
		case d.Name == "" || d.Name != strings.ToLower(d.Name) || slices.Contains(names, d.Name):
			return fmt.Errorf("backend %q needs a name of its own, in lower case", d.Name)
		case (d.Open == nil) == (d.OpenStore == nil) || len(d.Serves) == 0:
			return fmt.Errorf("backend %q needs Serves, and either Open or OpenStore", d.Name)
		}
		for _, pair := range d.Serves {
			if d.Open != nil && !pair.Remote.Valid() || d.Open == nil && pair.Remote < memreg.FirstCustomKind || !pair.Local.Valid() {
				return fmt.Errorf("backend %q cannot serve local %v and remote %v", d.Name, pair.Local, pair.Remote)
			} else if owner := owners[pair.Remote]; d.Open == nil && owner != "" && owner != d.Name {
				return fmt.Errorf("backends %q and %q both store %v", owner, d.Name, pair.Remote)
			}
			owners[pair.Remote] = d.Name
		}
		names = append(names, d.Name)
	}
	for _, name := range named {
		if !slices.Contains(names, name) {
			return fmt.Errorf("unknown backend %q: use some of %s", name, strings.Join(names, ", "))
		}
	}
	return nil
}

// Names lists those that run.
func (all Backends) Names() (names []string) {
	for _, b := range all {
		if b.Off == nil {
			names = append(names, b.Name)
		}
	}
	return names
}

// HasTransport reports whether a transport runs that is limited to one host, or one that is not.
func (all Backends) HasTransport(oneHost bool) bool {
	return slices.ContainsFunc(all, func(b *Backend) bool { return b.Transport != nil && b.OneHost == oneHost })
}

// StoreOf returns the store that has declared a kind of memory, or nil.
func (all Backends) StoreOf(kind memreg.Kind) backend.Store {
	for _, b := range all {
		if b.Store != nil && slices.ContainsFunc(b.Serves, func(p backend.Pair) bool { return p.Remote == kind }) {
			return b.Store
		}
	}
	return nil
}

// CheckKind fails for a kind of memory that is neither built in nor a store's.
func (all Backends) CheckKind(kind memreg.Kind) error {
	if kind.Valid() || all.StoreOf(kind) != nil {
		return nil
	}
	return xfer.Errorf(xfer.ErrInvalid, "unknown memory kind %v", kind)
}

// Storage returns the selector for the routes whose target has no link.
func (all Backends) Storage(log *slog.Logger) Selector {
	s := Selector{Log: log}
	for _, b := range all {
		if b.Store != nil {
			s.Add(b, b.Store.Routes())
		}
	}
	return s
}

// Close stops them all.
func (all Backends) Close() {
	for _, b := range all {
		if b.Transport != nil {
			b.Transport.Close()
		} else if b.Store != nil {
			b.Store.Close()
		}
	}
}
