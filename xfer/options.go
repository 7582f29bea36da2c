package xfer

import (
	"time"

	"github.com/ferryxfer/ferry/internal/option"
)

// An Option changes one setting of a request. Given when the request is made or
// posted, it holds for all later postings, except for WithEvent. Passing one
// allocates nothing.
type Option option.Option

// WithNotif sends msg to the peer once the data has landed. A nil msg sends
// nothing. The request keeps a copy.
func WithNotif(msg []byte) Option {
	return Option(option.New(option.Settings{Notif: msg}, func(s *option.Settings, v option.Settings) { s.Notif = v.Notif }))
}

// WithTimeout fails the request with ErrTimeout if it has not ended d after
// being posted, even if it is advancing. Zero removes the limit.
func WithTimeout(d time.Duration) Option {
	return Option(option.New(option.Settings{Timeout: d}, func(s *option.Settings, v option.Settings) { s.Timeout = v.Timeout }))
}

// WithStrict fails the request with ErrSlowPath rather than let it fall back.
func WithStrict() Option {
	return Option(option.New(option.Settings{}, func(s *option.Settings, _ option.Settings) { s.Strict = true }))
}

// WithStream starts the transfer once the work that is queued on a CUstream or
// cudaStream_t at the time of posting has finished. Zero is the default stream
// of the GPU that holds the request's local memory or, for DRAM, of every GPU that
// this process uses. A stream that is being captured into a graph is refused.
func WithStream(stream uintptr) Option { return withAfter(option.AfterStream, stream) }

// WithEvent starts the transfer once a recorded CUevent or cudaEvent_t has
// fired. It holds for one posting, and the event must live until that has ended.
func WithEvent(event uintptr) Option { return withAfter(option.AfterEvent, event) }

func withAfter(kind option.AfterKind, handle uintptr) Option {
	return Option(option.New(option.Settings{After: option.After{Kind: kind, Handle: handle}},
		func(s *option.Settings, v option.Settings) { s.After = v.After }))
}
