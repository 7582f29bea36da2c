package agent

import (
	"context"

	"github.com/ferryxfer/ferry/internal/request"
	"github.com/ferryxfer/ferry/internal/wait"
	"github.com/ferryxfer/ferry/xfer"
)

// GenNotif sends a copy of msg to a peer whose metadata is loaded, or that has
// connected to us. Messages to one peer arrive once each, in order.
//
// It does not wait for a connection. It waits only if 4 MiB of earlier messages
// are unconfirmed, and fails with ErrBacklog if that is because the peer does not
// read them. Messages for a peer that stays down are reported by a NotifsLost event.
func (a *Agent) GenNotif(peer string, msg []byte) error {
	return a.GenNotifContext(context.Background(), peer, msg)
}

// GenNotifContext is GenNotif that also stops waiting when ctx ends. It has then sent nothing.
func (a *Agent) GenNotifContext(ctx context.Context, peer string, msg []byte) error {
	_, err := a.notify(ctx, peer, msg, true)
	return err
}

// TryGenNotif is GenNotif that never waits. Where GenNotif would, it sends nothing and returns false.
func (a *Agent) TryGenNotif(peer string, msg []byte) (sent bool, err error) {
	return a.notify(context.Background(), peer, msg, false)
}

func (a *Agent) notify(ctx context.Context, name string, msg []byte, waits bool) (sent bool, err error) {
	err = a.do("notify", name, func() error {
		if err := request.NotifTooLong(msg); err != nil {
			return err
		}
		p, err := a.peers.Find(name)
		for err == nil {
			if sent, err = p.TryNotify(msg); sent || err != nil || !waits {
				break
			}
			err = p.AwaitRoom(ctx, a.ctx)
		}
		return err
	})
	return sent, err
}

// GetNotifs returns the notifications that have arrived, up to 64 MiB of them. It does not block.
func (a *Agent) GetNotifs() (notes []xfer.Notif) {
	a.peers.Inbox.Take(func(from string, msg []byte) { notes = append(notes, xfer.Notif{From: from, Msg: msg}) })
	return notes
}

// WaitNotif returns the next notification.
//
// If there is none and a connected peer has died, fallen silent or been cut off,
// one call fails with ErrPeerDown and that peer's name in From, so that nobody
// waits for a message that cannot come. The agent is unharmed: call again to
// wait for the other peers.
func (a *Agent) WaitNotif(ctx context.Context) (xfer.Notif, error) {
	from, msg, err := a.peers.Inbox.Wait(ctx)
	switch {
	case err == nil || from != "":
	case ctx.Err() != nil:
		err = wrap("wait for notification", "", wait.Error(ctx))
	default:
		err = wrap("wait for notification", "", err)
	}
	return xfer.Notif{From: from, Msg: msg}, err
}
