package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ferryxfer/ferry/internal/nofork"
)

// Target is an agent to dial.
type Target struct {
	Name  string
	ID    ID
	Token Token
	// SameHost means that it runs on our kernel, so its Socket is worth trying.
	SameHost bool
	Socket   string   // a Unix socket, or empty
	Addrs    []string // TCP addresses, likeliest first

	worked atomic.Pointer[string] // the latest of Addrs that did
}

// Dial connects and authenticates.
func (id *Identity) Dial(ctx context.Context, network, addr string, t *Target) (*Conn, error) {
	sock, err := nofork.Dial(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	c, err := id.client(ctx, sock, t)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", addr, err)
	}
	return c, nil
}

// dialErrors holds the failure of each address that dialAny tried, likeliest first.
type dialErrors []error

func (e dialErrors) Unwrap() []error { return e }

func (e dialErrors) Error() string {
	const shown = 3
	var parts []string
	for _, err := range e[:min(len(e), shown)] {
		parts = append(parts, err.Error())
	}
	if len(e) > shown {
		parts = append(parts, fmt.Sprintf("and %d more addresses", len(e)-shown))
	}
	return strings.Join(parts, "; ")
}

// dialAny returns the first of the TCP addresses to authenticate. It tries them
// in order, in waves that grow fourfold, so that a host with hundreds of
// unreachable addresses costs a tenth of a second rather than a timeout each.
func (id *Identity) dialAny(ctx context.Context, addrs []string, t *Target) (*Conn, error) {
	if len(addrs) == 0 {
		return nil, errors.New("it advertises no TCP address")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	errs := make(dialErrors, len(addrs))
	results := make(chan *Conn, len(addrs))
	var winner *Conn
	for started, ended, wave := 0, 0, 1; ended < started || winner == nil && started < len(addrs); {
		var nextWave <-chan time.Time
		if winner == nil && started < len(addrs) {
			for end := min(started+wave, len(addrs)); started < end; started++ {
				go func(i int) {
					var c *Conn
					if c, errs[i] = id.Dial(ctx, "tcp", addrs[i], t); c != nil {
						t.worked.Store(&addrs[i])
					}
					results <- c
				}(started)
			}
			wave, nextWave = 4*wave, time.After(25*time.Millisecond)
		}
		select {
		case <-nextWave:
		case c := <-results:
			ended++
			if c != nil && winner != nil {
				c.Drop()
			} else if c != nil {
				winner = c
				cancel()
			}
		}
	}
	if winner == nil {
		return nil, errs
	}
	return winner, nil
}

// Refused reports whether a failure to dial shows that nothing listens where the
// target did. An address that gave no answer leaves that open.
func Refused(err error) bool {
	var each dialErrors
	if !errors.As(err, &each) {
		each = dialErrors{err}
	}
	refused := func(err error) bool {
		return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT) || errors.Is(err, ErrWrongAgent)
	}
	return !slices.ContainsFunc(each, func(err error) bool { return !refused(err) })
}
