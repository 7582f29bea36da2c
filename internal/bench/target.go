package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/diagnose"
)

// order is a notification from the initiator. One field is set, or none.
type order struct {
	Setup        *poolSpec
	Fill, Verify *round
	Survey, Stop bool
}

type report struct {
	Error    string
	Metadata []byte
	Host     *diagnose.Host
	CPU      time.Duration
}

var ping = []byte("pingpong")

// Serve plays the target until it is dismissed, taking its orders by notification. In
// between it only waits, so the transfers get no help from the application. It closes a.
func Serve(ctx context.Context, a *agent.Agent) (err error) {
	var p *pool
	defer func() {
		if err = errors.Join(err, a.Close()); p != nil && err == nil {
			p.free()
		}
	}()
	for {
		note, err := a.WaitNotif(ctx)
		if err != nil {
			return err
		}
		if bytes.Equal(note.Msg, ping) {
			if err := a.GenNotif(note.From, ping); err != nil {
				return err
			}
			continue
		}
		var o order
		var r report
		switch err = json.Unmarshal(note.Msg, &o); {
		case err != nil:
		case o.Stop:
			return nil
		case o == order{}:
			r.CPU = cpuTime()
		case o.Survey:
			r.Host = diagnose.Survey()
		case o.Setup != nil:
			if p, err = replacePool(ctx, a, p, *o.Setup); err == nil {
				r.Metadata, err = a.GetLocalMD()
			}
		case o.Fill != nil && p != nil && o.Fill.poolBytes() <= p.spec.Bytes:
			err = p.fill(*o.Fill)
		case o.Verify != nil && p != nil && o.Verify.poolBytes() <= p.spec.Bytes:
			err = p.verify(*o.Verify)
		default:
			err = errors.New("an order out of turn")
		}
		if err != nil {
			r.Error = err.Error()
		}
		if err := send(a, note.From, &r); err != nil {
			return err
		}
	}
}

// replacePool returns the pool that is allocated, even with an error.
func replacePool(ctx context.Context, a *agent.Agent, old *pool, spec poolSpec) (*pool, error) {
	if old != nil {
		if err := a.DeregisterMem(ctx, old.List); err != nil {
			return old, err
		}
		old.free()
	}
	p, err := newPool(spec, target)
	if err != nil {
		return nil, err
	}
	if err = p.register(a); err != nil {
		p.free()
		return nil, err
	}
	return p, nil
}

func send(a *agent.Agent, to string, v any) error {
	msg, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return a.GenNotif(to, msg)
}
