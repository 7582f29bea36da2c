package request

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPollerWaitsOnlyWhenItsRoundComesBack(t *testing.T) {
	a, b, c := make(chan struct{}), make(chan struct{}), make(chan struct{})
	var p poller
	require.Nil(t, p.note(a, true), "the first poll of a posting")
	require.Nil(t, p.note(b, true))
	require.Equal(t, []<-chan struct{}{a, b}, p.note(a, true), "either of them ends the wait")
	require.Nil(t, p.note(a, false), "it did other work in between")
	require.Len(t, p.note(a, true), 1)

	close(a)
	require.Nil(t, p.note(c, true))
	require.Equal(t, []<-chan struct{}{c}, p.note(c, true), "a round does not start at a posting that has ended")

	for range 3 {
		require.Nil(t, p.note(nil, true), "it polls alone")
	}
	for range 2 * maxRound {
		require.Nil(t, p.note(make(chan struct{}), true))
	}
	require.LessOrEqual(t, len(p.round), maxRound)
}
