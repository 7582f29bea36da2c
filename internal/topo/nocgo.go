//go:build !cgo

package topo

import "errors"

type nvmlSource struct{}

func (nvmlSource) Between(_, _ string) (Link, error) {
	return Link{}, errors.New("built with CGO_ENABLED=0, so without NVML")
}

func (nvmlSource) Rates(string) Rates { return Rates{} }
