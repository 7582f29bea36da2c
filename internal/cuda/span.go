package cuda

import "fmt"

// Span returns the allocations that hold the n bytes of device memory at addr,
// in order. It fails unless all of them are mapped on dev: a bad address in a
// kernel would kill the application's whole context.
func Span(d Driver, dev int, addr, n uint64) ([]Allocation, error) {
	var span []Allocation
	for at := addr; at < addr+n; {
		a, err := d.Allocation(at)
		switch {
		case err != nil:
			return nil, err
		case a.Type == Pinned:
			return nil, fmt.Errorf("%#x is host memory: register it as DRAM", at)
		case a.Type == Unknown && at == addr:
			return nil, fmt.Errorf("%#x is not CUDA device memory", at)
		case a.Type == Unknown:
			return nil, fmt.Errorf("it runs %d bytes past the end of its CUDA allocation", addr+n-at)
		case a.Device != dev:
			return nil, fmt.Errorf("%#x is on GPU %d, not GPU %d", at, a.Device, dev)
		}
		span, at = append(span, a), a.Base+a.Size
	}
	return span, nil
}
