//go:build !cgo

package cuda

import "errors"

func load() (Driver, error) {
	return nil, errors.New("this program was built with CGO_ENABLED=0, so it cannot load the CUDA driver")
}
