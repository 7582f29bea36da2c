package cuda

import (
	"context"
	"time"

	"github.com/ferryxfer/ferry/internal/spin"
)

// Await returns when an event has fired or ctx has ended. It polls, at first without a pause.
func Await(ctx context.Context, d Driver, e Event, eager time.Duration) (err error) {
	settled := func() bool {
		var fired bool
		fired, err = d.Fired(e)
		return fired || err != nil || ctx.Err() != nil
	}
	for began := spin.Now(); !spin.Until(eager, settled); eager = 0 {
		spin.Nap(spin.Now() - began)
	}
	return err
}
