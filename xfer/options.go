package xfer

import "time"

// Options are a request's settings. Programs set them through the With functions.
type Options struct {
	Notif   []byte // nil for none
	Timeout time.Duration
	Strict  bool
	// After is CUDA work that must finish before the transfer starts.
	After After
}

// After names a CUDA stream or event by its handle.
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

// An Option changes one setting. Given when a request is made or posted, it
// holds for that posting and all later ones. It is a plain value, so passing
// one allocates nothing.
type Option struct {
	apply func(*Options, Options)
	value Options
}

// Apply makes the changes in opts.
func (o *Options) Apply(opts []Option) {
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(o, opt.value)
		}
	}
}

// WithNotif sends msg to the peer once the data has landed. A nil msg sends
// nothing. The request keeps a copy.
func WithNotif(msg []byte) Option {
	return Option{func(o *Options, v Options) { o.Notif = v.Notif }, Options{Notif: msg}}
}

// WithTimeout fails the request with ErrTimeout if it has not ended d after
// being posted, even if it is advancing. Zero removes the limit.
func WithTimeout(d time.Duration) Option {
	return Option{func(o *Options, v Options) { o.Timeout = v.Timeout }, Options{Timeout: d}}
}

// WithStrict fails the request with ErrSlowPath rather than let it fall back.
func WithStrict() Option {
	return Option{apply: func(o *Options, _ Options) { o.Strict = true }}
}

// WithStream starts the transfer once the work that is queued on a CUstream or
// cudaStream_t at the time of posting has finished. Zero is the default stream
// of the GPU that holds the request's local memory.
func WithStream(stream uintptr) Option { return withAfter(After{AfterStream, stream}) }

// WithEvent starts the transfer once a recorded CUevent or cudaEvent_t has
// fired. The event must live until the request ends.
func WithEvent(event uintptr) Option { return withAfter(After{AfterEvent, event}) }

func withAfter(a After) Option {
	return Option{func(o *Options, v Options) { o.After = v.After }, Options{After: a}}
}
