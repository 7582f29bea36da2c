//go:build !cgo

package ucx

import (
	"context"
	"errors"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

var errNoCgo = errors.New("this program was built with CGO_ENABLED=0, so it cannot load UCX")

// Version fails: UCX needs cgo.
func Version() (string, error) { return "", errNoCgo }

// New makes a backend whose one route says why it cannot run.
func New(*backend.Host) backend.Backend { return absent{} }

type absent struct{}

func (absent) Connect(*backend.Peer) backend.Conn                  { return absent{} }
func (absent) Close()                                              {}
func (absent) Routes() []backend.Route                             { return []backend.Route{absent{}} }
func (absent) Accept(*backend.Lane) ([]byte, func(), error)        { return nil, nil, errNoCgo }
func (absent) Grant(*memreg.Region, uint32) (backend.Grant, error) { return backend.Grant{}, errNoCgo }
func (absent) Applies(*xfer.Plan) bool                             { return true }
func (absent) Check(*xfer.Plan) error                              { return errNoCgo }
func (absent) Prepare(context.Context, *xfer.Plan) error           { return errNoCgo }
func (absent) Describe(*xfer.Plan) backend.Info                    { return backend.Info{} }
func (absent) Start(job *backend.Job)                              { job.Finish(errNoCgo) }
func (absent) Reap()                                               {}
