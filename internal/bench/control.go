package bench

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/diagnose"
	"github.com/ferryxfer/ferry/xfer"
)

// Target gives Serve its orders. It has an agent of its own, so that the measured one starts cold.
type Target struct {
	ctx    context.Context // it also ends if the target goes down
	config agent.Config
	agent  *agent.Agent
	name   string
}

// With connects to the target whose metadata is ticket, calls f, and dismisses the target.
func With(ctx context.Context, config agent.Config, ticket []byte, f func(*Target) error) (err error) {
	t := &Target{config: config}
	if t.agent, err = agent.New("control", config); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.agent.Close()) }()
	if t.name, err = t.agent.LoadRemoteMD(ticket); err != nil {
		return err
	}
	if err := t.agent.MakeConnection(ctx, t.name); err != nil {
		return err
	}
	defer func() { _ = send(t.agent, t.name, &order{Stop: true}) }() // it may be gone
	t.ctx = untilPeerDown(ctx, t.agent)
	return f(t)
}

// Survey describes the target's host.
func (t *Target) Survey() (*diagnose.Host, error) {
	r, err := t.ask(order{Survey: true})
	return r.Host, err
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

func (t *Target) ask(o order) (r report, err error) {
	var note xfer.Notif
	if err = send(t.agent, t.name, &o); err == nil {
		note, err = t.agent.WaitNotif(t.ctx)
	}
	if err == nil {
		err = json.Unmarshal(note.Msg, &r)
	}
	if t.ctx.Err() != nil {
		err = context.Cause(t.ctx)
	}
	if r.Error != "" {
		err = errors.New("the target: " + r.Error)
	}
	return r, err
}
