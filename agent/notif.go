package agent

import (
	"context"
	"errors"

	"github.com/ferryxfer/ferry/internal/mail"
	"github.com/ferryxfer/ferry/xfer"
)

func notifTooLong(n int) error {
	return xfer.Errorf(xfer.ErrLimit, "a notification of %d bytes; the most is %d", n, xfer.MaxNotif)
}

// GenNotif sends a copy of msg to a peer whose metadata is loaded, or that has
// connected to us. Messages to one peer arrive once each, in order.
//
// It does not wait for a connection. It waits only if 4 MiB of earlier messages
// are unconfirmed, and fails with ErrBacklog if that is because the peer does not
// read them. Messages for a peer that stays down are reported by a NotifsLost event.
func (a *Agent) GenNotif(peer string, msg []byte) error {
	return a.do("notify", peer, func() error {
		if len(msg) > xfer.MaxNotif {
			return notifTooLong(len(msg))
		}
		p, err := a.peer(peer)
		for err == nil {
			if err = p.failure(); err != nil {
				break
			}
			taken, linked := p.box.Offer(msg)
			if !linked {
				p.pursue()
			}
			if taken {
				break
			}
			err = p.awaitRoom()
		}
		return err
	})
}

// TryGenNotif is GenNotif that never waits. Where GenNotif would, it sends nothing and returns false.
func (a *Agent) TryGenNotif(peer string, msg []byte) (sent bool, err error) {
	err = a.do("notify", peer, func() error {
		if len(msg) > xfer.MaxNotif {
			return notifTooLong(len(msg))
		}
		p, err := a.peer(peer)
		if err == nil {
			err = p.failure()
		}
		if err != nil {
			return err
		}
		var linked bool
		if sent, linked = p.box.Offer(msg); !linked {
			p.pursue()
		}
		return nil
	})
	return sent, err
}

func (p *peer) awaitRoom() error {
	ctx, cancel := p.agent.bounded(context.Background(), p.agent.config.Timeout)
	defer cancel()
	err := p.box.AwaitRoom(ctx)
	if errors.Is(err, mail.ErrFull) {
		return xfer.ErrBacklog
	}
	return err
}

// GetNotifs returns the notifications that have arrived, up to 64 MiB of them. It does not block.
func (a *Agent) GetNotifs() (notes []xfer.Notif) {
	a.inbox.Take(func(from string, msg []byte) { notes = append(notes, xfer.Notif{From: from, Msg: msg}) })
	return notes
}

// WaitNotif returns the next notification.
//
// If there is none and a connected peer has died, fallen silent or been cut off,
// one call fails with ErrPeerDown and that peer's name in From, so that nobody
// waits for a message that cannot come. The agent is unharmed: call again to
// wait for the other peers.
func (a *Agent) WaitNotif(ctx context.Context) (xfer.Notif, error) {
	from, msg, err := a.inbox.Wait(ctx)
	switch {
	case err == nil || from != "":
	case ctx.Err() != nil:
		err = wrap("wait for notification", "", contextError(ctx))
	default:
		err = wrap("wait for notification", "", err)
	}
	return xfer.Notif{From: from, Msg: msg}, err
}
