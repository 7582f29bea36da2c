package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/xfer"
)

// order is a notification from the initiator. One field is set.
type order struct {
	Setup        *poolSpec
	Fill, Verify *round
	Stop         bool
}

type report struct {
	Error    string
	Metadata []byte
}

var ping = []byte("pingpong")

// Serve plays the target of one run, taking its orders by notification. In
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
		case o.Setup != nil && p == nil:
			if p, err = newPool(*o.Setup, target); err != nil {
				p = nil
			} else if err = p.register(a); err == nil {
				r.Metadata, err = a.GetLocalMD()
			}
		case o.Fill != nil && p != nil && o.Fill.poolBytes() <= p.spec.Bytes:
			err = p.fill(*o.Fill)
		case o.Verify != nil && p != nil && o.Verify.poolBytes() <= p.spec.Bytes:
			err = p.verify(*o.Verify)
		default:
			err = errors.New("an order out of turn: a target serves one run")
		}
		if err != nil {
			r.Error = err.Error()
		}
		if err := send(a, note.From, &r); err != nil {
			return err
		}
	}
}

func send(a *agent.Agent, to string, v any) error {
	msg, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return a.GenNotif(to, msg)
}

// control gives the target its orders. It has an agent of its own, so that the
// measured one starts cold.
type control struct {
	agent  *agent.Agent
	target string
}

// untilPeerDown ends with a's first lost peer. WaitNotif alone outwaits one that closes in good order.
func untilPeerDown(ctx context.Context, a *agent.Agent) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for ctx.Err() == nil {
			if event, err := a.WaitEvent(ctx); err != nil || event.Kind == xfer.PeerDown {
				cancel(cmp.Or(event.Err, err))
			}
		}
	}()
	return ctx
}

func (c control) ask(ctx context.Context, o order) (r report, err error) {
	var note xfer.Notif
	if err = send(c.agent, c.target, &o); err == nil {
		note, err = c.agent.WaitNotif(ctx)
	}
	if err == nil {
		err = json.Unmarshal(note.Msg, &r)
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if r.Error != "" {
		err = errors.New("the target: " + r.Error)
	}
	return r, err
}
