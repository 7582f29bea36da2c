package backend

import (
	"cmp"
	"context"
	"time"

	"github.com/ferryxfer/ferry/internal/spin"
)

// Cache keeps one T for each region, such as a mapping or a key, until the
// region is released. It also remembers a failure to make one, for as long as
// Backoff says. The zero value is ready. Reading takes no lock. If T is an interface, a value may not be nil.
type Cache[T any] struct{ key cacheKey }

// cacheKey has a size, so that each cache has an address of its own.
type cacheKey struct{ _ byte }

// Get returns the region's value, a recent failure to make it, or ErrUnprepared.
func (c *Cache[T]) Get(r *Region) (value T, err error) {
	switch a := r.find(&c.key); {
	case a == nil:
		return value, ErrUnprepared
	case a.value == nil:
		return value, a.failure.Err()
	default:
		return a.value.(T), nil
	}
}

// Value returns the value of a region that is known to have one.
func (c *Cache[T]) Value(r *Region) T { return r.find(&c.key).value.(T) }

// Put records the outcome of an attempt to make the region's value. Release, which
// may be nil, runs with the region's; or at once, if the region has a value already.
// After an error it is not called. Put returns nil if the region now has a value.
func (c *Cache[T]) Put(r *Region, value T, release func(), err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	old := cmp.Or(r.find(&c.key), new(attachment))
	switch {
	case old.value != nil:
		if err == nil && release != nil {
			release()
		}
		return nil
	case err != nil:
		r.attach(attachment{cache: &c.key, failure: old.failure.Next(err)})
	default:
		r.attach(attachment{cache: &c.key, value: value, release: release})
	}
	return err
}

// Check is Route.Check for a route that needs a value for each of regions.
func (c *Cache[T]) Check(regions []*Region) (result error) {
	for _, r := range regions {
		if a := r.find(&c.key); a == nil {
			result = ErrUnprepared
		} else if a.value == nil {
			if result = a.failure.Err(); result != ErrUnprepared { //nolint:errorlint // never wrapped
				return result
			}
		}
	}
	return result
}

// Fill is the matching Prepare, for a peer's regions. It requests one part of
// each that has no value, and keeps what open makes of the grant.
func (c *Cache[T]) Fill(ctx context.Context, control Control, regions []*Region, part uint32,
	open func(*Region, Grant) (value T, release func(), err error),
) error {
	var requests []GrantRequest
	for _, r := range regions {
		if _, err := c.Get(r); err != nil {
			requests = append(requests, GrantRequest{r, part})
		}
	}
	var failed error
	err := control.RequestGrants(ctx, requests, func(i int, g Grant, err error) {
		var value T
		var release func()
		if err == nil {
			value, release, err = open(requests[i].Region, g)
		}
		failed = cmp.Or(failed, c.Put(requests[i].Region, value, release, err))
	})
	return cmp.Or(err, failed)
}

// Backoff remembers a failure until it is worth trying again: at once after the
// first, and then after a pause that doubles from 10 ms to 30 s. So a passing
// failure does not stick, and a lasting one costs next to nothing.
type Backoff struct {
	err         error
	until, next time.Duration
}

// Next returns the state after one more failure.
func (b Backoff) Next(err error) Backoff {
	return Backoff{err, spin.Now() + b.next, min(max(2*b.next, 10*time.Millisecond), 30*time.Second)}
}

// Err returns the failure, or ErrUnprepared if it is time to try again.
func (b Backoff) Err() error {
	if b.err == nil || spin.Now() >= b.until {
		return ErrUnprepared
	}
	return b.err
}
