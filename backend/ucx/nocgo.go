//go:build !cgo

package ucx

import (
	"errors"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/resources"
)

var errNoCgo = errors.New("this program was built with CGO_ENABLED=0, so it cannot load UCX")

// Version fails: UCX needs cgo.
func Version() (string, error) { return "", errNoCgo }

func open(*resources.Host, bool) (backend.Backend, error) { return nil, errNoCgo }
