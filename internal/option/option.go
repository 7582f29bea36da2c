// Package option holds a request's settings, which programs give through package xfer.
package option

import "time"

// Settings are those of one request.
type Settings struct {
	Notif   []byte // nil for none
	Timeout time.Duration
	Strict  bool
	After   After
}

// After is CUDA work that must finish before a transfer starts.
type After struct {
	Kind   AfterKind
	Handle uintptr
}

// AfterKind says what an After's handle is.
type AfterKind uint8

// The kinds of CUDA work that a request can wait for.
const (
	AfterNothing AfterKind = iota
	AfterStream
	AfterEvent
)

// Option changes one setting. It is a plain value, so passing one allocates nothing.
type Option struct {
	apply func(*Settings, Settings)
	value Settings
}

// New returns the option that calls apply with value.
func New(value Settings, apply func(s *Settings, value Settings)) Option { return Option{apply, value} }

// Apply makes the change.
func (o Option) Apply(s *Settings) {
	if o.apply != nil {
		o.apply(s, o.value)
	}
}
