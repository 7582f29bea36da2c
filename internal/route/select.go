package route

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/xfer"
)

// Candidate is a route and the backend that offers it.
type Candidate struct {
	Backend string
	Route   backend.Route

	serves []backend.Pair
	off    error // in place of Route, why the backend cannot be used with this target
	logged atomic.Bool
}

// Selector picks the fastest route that works, for one target.
type Selector struct {
	Log        *slog.Logger
	candidates []*Candidate
}

// Add appends a backend's routes. Backends come fastest first.
func (s *Selector) Add(b *Backend, offers []backend.Offer) {
	for _, offer := range offers {
		c := &Candidate{Backend: b.Name, Route: offer.Route, serves: offer.Serves}
		if c.serves == nil {
			c.serves = b.Serves
		}
		s.candidates = append(s.candidates, c)
	}
}

// AddOff appends a backend that cannot be used, so that a path can say why.
func (s *Selector) AddOff(b *Backend, why error) {
	s.candidates = append(s.candidates, &Candidate{Backend: b.Name, serves: b.Serves, off: why})
}

// Choice is the outcome of a selection.
type Choice struct {
	*Candidate
	Info backend.Info

	passed []passed
	inline [3]passed
}

type passed struct {
	backend string
	why     error
}

// Pick chooses without blocking. It returns backend.ErrUnprepared if that takes Prepare.
func (s *Selector) Pick(plan *backend.Plan, strict bool, c *Choice) error {
	return s.choose(plan, strict, c, nil)
}

// Prepare chooses, and prepares routes as it goes.
func (s *Selector) Prepare(ctx context.Context, plan *backend.Plan, strict bool, c *Choice) error {
	return s.choose(plan, strict, c, func(r backend.Route) (why, fatal error) {
		why = r.Prepare(ctx, plan)
		switch {
		case ctx.Err() != nil:
			return nil, context.Cause(ctx)
		case errors.Is(why, xfer.ErrStale):
			return nil, why
		}
		return why, nil
	})
}

func (s *Selector) choose(plan *backend.Plan, strict bool, c *Choice, prepare func(backend.Route) (why, fatal error)) error {
	if c.passed == nil {
		c.passed = c.inline[:]
	}
	c.Candidate, c.passed = nil, c.passed[:0]
	pair := backend.Pair{Local: plan.LocalKind, Remote: plan.RemoteKind}
	for _, candidate := range s.candidates {
		why := candidate.off
		if !slices.Contains(candidate.serves, pair) || why == nil && !candidate.Route.Applies(plan) {
			continue
		}
		if why == nil {
			why = candidate.Route.Check(plan)
		}
		if why == backend.ErrUnprepared { //nolint:errorlint // never wrapped, and this is the hot path
			if prepare == nil {
				return why
			}
			var fatal error
			if why, fatal = prepare(candidate.Route); fatal != nil {
				return fatal
			}
		}
		if why != nil {
			c.passed = append(c.passed, passed{candidate.Backend, why})
			continue
		}
		c.Candidate, c.Info = candidate, candidate.Route.Describe(plan)
		if !c.Fallback() {
			return nil
		}
		if strict {
			return xfer.Errorf(xfer.ErrSlowPath, "%v", c.Path())
		}
		if !candidate.logged.Load() && !candidate.logged.Swap(true) {
			path := c.Path()
			s.Log.Warn("ferry: using a slower route", "backend", path.Backend, "mechanism", path.Mechanism, "reason", path.Reason)
		}
		return nil
	}
	return c.noRoute(plan)
}

func isExpected(why error) bool {
	_, expected := errors.AsType[backend.Expected](why)
	return expected
}

// Fallback reports whether a faster route should have worked.
func (c *Choice) Fallback() bool {
	for i := range c.passed {
		if !isExpected(c.passed[i].why) {
			return true
		}
	}
	return false
}

// noRoute wraps the last route's failure, which may be a timeout or a dead peer.
func (c *Choice) noRoute(plan *backend.Plan) error {
	err := xfer.Errorf(xfer.ErrNoRoute, "local %v, remote %v", plan.LocalKind, plan.RemoteKind)
	for _, p := range c.reasons() {
		err = fmt.Errorf("%w; %w", err, p)
	}
	return err
}

// reasons lists why routes were passed over, each reason once.
func (c *Choice) reasons() (all []error) {
	for _, p := range c.passed {
		reason := fmt.Errorf("%s: %w", p.backend, p.why)
		if !slices.ContainsFunc(all, func(e error) bool { return e.Error() == reason.Error() }) {
			all = append(all, reason)
		}
	}
	return all
}

// Path explains the choice.
func (c *Choice) Path() xfer.Path {
	var reasons []string
	for _, reason := range c.reasons() {
		reasons = append(reasons, reason.Error())
	}
	path := xfer.Path{Reason: strings.Join(reasons, "; "), Fallback: c.Fallback()}
	if c.Candidate != nil {
		path.Backend, path.Mechanism = c.Backend, c.Info.Mechanism+c.Info.Detail
		if len(reasons) == 0 {
			path.Reason = "the fastest route for this memory"
		}
	}
	return path
}

// Set copies other.
func (c *Choice) Set(other *Choice) {
	c.Candidate, c.Info, c.passed = other.Candidate, other.Info, append(c.inline[:0], other.passed...)
}
