package backend

import (
	"context"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// CheckKept is the Check of a route that keeps, under key, a value or an error
// with each of the peer's regions.
func CheckKept(plan *xfer.Plan, key any) error {
	var result error
	for _, r := range plan.Remote {
		switch kept := r.Kept(key).(type) {
		case nil:
			result = ErrUnprepared
		case error:
			return kept
		}
	}
	return result
}

// AskAndKeep is the matching Prepare. It asks for one part of each region that
// has nothing under key, and keeps what open makes of the grant.
func (p *Peer) AskAndKeep(ctx context.Context, backend string, plan *xfer.Plan, key any, part uint32,
	open func(*memreg.Region, Grant) (value any, release func(), err error),
) error {
	var asks []Ask
	for _, r := range plan.Remote {
		if r.Kept(key) == nil {
			asks = append(asks, Ask{r, part})
		}
	}
	if err := p.Control.Ask(ctx, backend, asks, func(i int, g Grant, err error) {
		var value any
		var release func()
		if err == nil {
			value, release, err = open(asks[i].Region, g)
		}
		if err != nil {
			value, release = err, nil
		}
		asks[i].Region.Keep(key, value, release)
	}); err != nil {
		return err
	}
	return CheckKept(plan, key)
}
