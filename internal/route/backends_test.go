package route

import (
	"errors"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

const disk = memreg.FirstCustomKind

// fake is a transport, a store, and their route.
type fake struct {
	backend.Backend
	backend.Route
	failure error // of Open or Check
	closed  bool
}

func (f *fake) Close()                            { f.closed = true }
func (*fake) Register(*backend.Region) error      { return nil }
func (f *fake) Routes() []backend.Offer           { return []backend.Offer{{Route: f}} }
func (*fake) Applies(*backend.Plan) bool          { return true }
func (f *fake) Check(*backend.Plan) error         { return f.failure }
func (*fake) Describe(*backend.Plan) backend.Info { return backend.Info{} }

func (f *fake) transport(name string, serves ...backend.Pair) backend.Driver {
	return backend.Driver{Name: name, Serves: serves, Open: func(backend.Env) (backend.Backend, error) { return f, f.failure }}
}

func (f *fake) store(name string, serves ...backend.Pair) backend.Driver {
	return backend.Driver{Name: name, Serves: serves, OpenStore: func(backend.Env) (backend.Store, error) { return f, f.failure }}
}

var toDRAM, toDisk = backend.Pair{}, backend.Pair{Remote: disk}

func TestOpenRefusesBadDrivers(t *testing.T) {
	f := new(fake)
	both := f.transport("a", toDRAM)
	both.OpenStore = f.store("a").OpenStore
	for name, c := range map[string]struct {
		drivers []backend.Driver
		words   string
	}{
		"no name":              {[]backend.Driver{f.transport("", toDRAM)}, "a name of its own"},
		"upper case":           {[]backend.Driver{f.transport("A", toDRAM)}, "lower case"},
		"one name twice":       {[]backend.Driver{f.transport("a", toDRAM), f.store("a", toDisk)}, "a name of its own"},
		"no kinds":             {[]backend.Driver{f.transport("a")}, "needs Serves"},
		"no way to open":       {[]backend.Driver{{Name: "a", Serves: both.Serves}}, "either Open or OpenStore"},
		"two ways to open":     {[]backend.Driver{both}, "either Open or OpenStore"},
		"a peer's custom kind": {[]backend.Driver{f.transport("a", toDisk)}, "cannot serve"},
		"a store of DRAM":      {[]backend.Driver{f.store("a", toDRAM)}, "cannot serve"},
		"a local custom kind":  {[]backend.Driver{f.store("a", backend.Pair{Local: disk, Remote: disk})}, "cannot serve"},
		"one kind twice":       {[]backend.Driver{f.store("a", toDisk), f.store("b", toDisk)}, `"a" and "b" both store`},
		"an unknown name":      {[]backend.Driver{f.transport("b", toDRAM)}, `unknown backend "a": use some of b`},
	} {
		_, err := Open(c.drivers, backend.Env{Named: []string{"a"}})
		assert.ErrorIs(t, err, xfer.ErrInvalid, name)
		assert.ErrorContains(t, err, c.words, name)
	}
}

func TestOnlyANamedBackendMustStart(t *testing.T) {
	good, broken, absent := new(fake), &fake{failure: errors.New("broken")}, &fake{failure: backend.Expected("no device")}
	drivers := []backend.Driver{good.transport("good", toDRAM), broken.store("broken", toDisk), absent.transport("absent", toDRAM)}
	for _, named := range [][]string{nil, {"good", "absent"}} {
		all, err := Open(drivers, backend.Env{Named: named})
		require.NoError(t, err)
		assert.Equal(t, []string{"good"}, all.Names())
		assert.ErrorIs(t, all.CheckKind(disk), xfer.ErrInvalid)
		all.Close()
		assert.Equal(t, []bool{true, false, false}, []bool{good.closed, broken.closed, absent.closed})
		good.closed = false
	}
	_, err := Open(drivers, backend.Env{Named: []string{"good", "broken"}})
	assert.ErrorIs(t, err, xfer.ErrNotSupported)
	assert.ErrorIs(t, err, broken.failure)
	assert.True(t, good.closed)
}

func TestRoutesServeOnlyTheirDeclaredKinds(t *testing.T) {
	a, b := new(fake), new(fake)
	all, err := Open([]backend.Driver{a.store("a", toDisk), b.store("b", backend.Pair{Remote: disk + 1})}, backend.Env{})
	require.NoError(t, err)
	assert.Same(t, b, all.StoreOf(disk+1))
	assert.NoError(t, all.CheckKind(disk))
	assert.ErrorIs(t, all.CheckKind(disk+2), xfer.ErrInvalid)
	var c Choice
	s := all.Storage(slog.New(slog.DiscardHandler))
	require.NoError(t, s.Pick(&backend.Plan{RemoteKind: disk + 1}, true, &c))
	assert.Equal(t, "b", c.Backend)
	assert.ErrorIs(t, s.Pick(&backend.Plan{LocalKind: memreg.VRAM, RemoteKind: disk}, false, &c), xfer.ErrNoRoute)
}
