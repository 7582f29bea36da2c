package mail

import (
	"bytes"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/link"
)

// end is one side of a link whose frames move only when the test says so.
type end struct {
	*Box
	local bool
	sent  []link.Frame
}

func (e *end) CarriesFiles() bool { return e.local }
func (e *end) Send(f link.Frame) {
	f.Body = bytes.Clone(f.Body)
	e.sent = append(e.sent, f)
}

func (e *end) deliverTo(t *testing.T, other *end, n int) {
	for ; n > 0 && len(e.sent) > 0; n-- {
		f := e.sent[0]
		e.sent = e.sent[1:]
		require.NoError(t, other.Message(other, f))
	}
}

func (e *end) take() (got []string) {
	e.inbox.Take(func(_ string, msg []byte) { got = append(got, string(msg)) })
	return got
}

func newEnd() *end { return endOf(NewInbox()) }

// endOf makes an end whose delayed acknowledgements wait for the test's Tick.
func endOf(inbox *Inbox) *end {
	e := &end{Box: NewBox(inbox, "peer")}
	e.rx.ackTimer = time.AfterFunc(time.Hour, func() {})
	return e
}

// reconnect loses whatever was on its way.
func reconnect(local bool, ends ...*end) (lost int) {
	for _, e := range ends {
		e.Detach()
		for _, f := range e.sent {
			link.CloseFiles(f.Files...)
		}
		e.local, e.sent = local, nil
	}
	for i, e := range ends {
		lost += e.Attach(e, ends[len(ends)-1-i].ID)
	}
	return lost
}

func settle(t *testing.T, a, b *end) {
	for len(a.sent)+len(b.sent) > 0 {
		a.deliverTo(t, b, len(a.sent))
		b.deliverTo(t, a, len(b.sent))
	}
}

func TestEachArrivesOnceAcrossBrokenLinks(t *testing.T) {
	for seed := range uint64(20) {
		rng := rand.New(rand.NewPCG(seed, 0))
		a, b := newEnd(), newEnd()
		var sent, got []string
		take := func() { got = append(got, b.take()...) }
		for range 3000 {
			switch n := rng.IntN(100); {
			case n < 60:
				msg := strconv.Itoa(len(sent)/2) + string(make([]byte, rng.IntN(2)*300))
				a.Put([]byte(msg))
				sent = append(sent, msg)
			case n < 80:
				a.deliverTo(t, b, rng.IntN(6))
			case n < 90:
				b.Tick()
				b.deliverTo(t, a, rng.IntN(3))
			case n < 98:
				take()
			default:
				reconnect(rng.IntN(2) == 0, a, b)
			}
		}
		settle(t, a, b)
		take()
		require.Equal(t, sent, got, "seed %d", seed)
	}
}

func TestUnreadInboxPushesBack(t *testing.T) {
	a, b := newEnd(), newEnd()
	reconnect(false, a, b)
	msg, accepted := make([]byte, 64<<10), 0
	for ; !a.Refusing(); accepted++ {
		msg[0]++
		taken, _ := a.Offer(msg)
		require.True(t, taken)
		settle(t, a, b)
	}
	require.ErrorIs(t, a.AwaitRoom(t.Context()), ErrFull)
	assert.Less(t, b.inbox.cost, inboxLimit+len(msg)+overhead)

	for range 2 {
		b.inbox.Take(func(string, []byte) { accepted-- })
		settle(t, a, b)
	}
	assert.Zero(t, accepted, "none was dropped")
	assert.NoError(t, a.AwaitRoom(t.Context()))
}

func TestEitherSideMayForgetTheOther(t *testing.T) {
	a, b := newEnd(), newEnd()
	reconnect(false, a, b)
	for _, e := range []*end{a, b} {
		e.Put([]byte("confirmed"))
	}
	settle(t, a, b)
	a.Tick()
	b.Tick()
	settle(t, a, b)
	a.Put([]byte("arrived, unconfirmed"))
	a.deliverTo(t, b, 1)
	a.Detach()
	b.Detach()
	a.Put([]byte("never sent"))

	b = endOf(b.inbox)
	b.Put([]byte("from the new box"))
	assert.Equal(t, 1, reconnect(false, a, b))
	settle(t, a, b)
	assert.Equal(t, []string{"confirmed", "from the new box"}, a.take())
	assert.Equal(t, []string{"confirmed", "arrived, unconfirmed", "never sent"}, b.take())
}

func TestTheRingConfirmsWhatADeadPeerHadRead(t *testing.T) {
	a, b := newEnd(), newEnd()
	reconnect(true, a, b)
	settle(t, a, b)
	a.Put([]byte("read"))
	require.Equal(t, []string{"read"}, b.take())
	a.Put([]byte("unread"))
	a.Detach()
	unconfirmed, _ := a.Unconfirmed()
	assert.Equal(t, 1, unconfirmed)
}

func FuzzFrames(f *testing.F) {
	f.Add([]byte{0, 1, 0, 1, 1, 5, 1, 2, 0, 2, 2, 1, 3, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		e, notifs := newEnd(), 0
		reconnect(false, e)
		for ; len(script) >= 3; script = script[3:] {
			e.Put(script[:3])
			frame := link.Frame{Kind: kindStart + link.Kind(script[0]%5), ID: uint64(int8(script[1])), Method: script[2] & 1, Body: script[:script[2]%3]}
			if err := e.Message(e, frame); err != nil {
				reconnect(false, e)
			} else if frame.Kind == kindNotif {
				notifs++
			}
		}
		e.inbox.Take(func(string, []byte) { notifs-- })
		require.GreaterOrEqual(t, notifs, 0)
		require.GreaterOrEqual(t, e.tx.keptCost, e.tx.sentCost)
	})
}
