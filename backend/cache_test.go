package backend

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var errOpen = errors.New("it would not open")

func TestReleaseGoesNewestFirst(t *testing.T) {
	var r Region
	var a, b Cache[int]
	var order []string
	note := func(s string) func() { return func() { order = append(order, s) } }
	require.Error(t, a.Put(&r, 0, note("failure"), errOpen))
	assert.False(t, r.NeedsRelease())
	r.OnRelease(note("plain"))
	require.NoError(t, b.Put(&r, 2, note("b"), nil))
	require.NoError(t, a.Put(&r, 1, note("a"), nil))
	assert.Equal(t, []int{1, 2}, []int{a.Value(&r), b.Value(&r)})
	assert.True(t, r.NeedsRelease())
	r.Release()
	r.Release()
	assert.Equal(t, []string{"a", "b", "plain"}, order)
	assert.Equal(t, ErrUnprepared, a.Check([]*Region{&r}))
}

func TestTheFirstValueStands(t *testing.T) {
	var r Region
	var c Cache[int]
	released := false
	require.NoError(t, c.Put(&r, 1, nil, nil))
	require.NoError(t, c.Put(&r, 2, func() { released = true }, nil))
	require.NoError(t, c.Put(&r, 3, func() { t.Error("a failure was released") }, errOpen))
	assert.True(t, released)
	assert.Equal(t, 1, c.Value(&r))
	r.Release()
}

func TestAFailureIsRetriedAfterADoublingPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r, untried Region
		var c Cache[int]
		require.Equal(t, errOpen, c.Put(&r, 0, nil, errOpen))
		for i := range 16 {
			_, err := c.Get(&r)
			require.Equal(t, ErrUnprepared, err)
			require.Equal(t, errOpen, c.Put(&r, 0, nil, errOpen))
			time.Sleep(min(10*time.Millisecond<<i, 30*time.Second) - 1)
			require.Equal(t, errOpen, c.Check([]*Region{&untried, &r}))
			time.Sleep(time.Nanosecond)
		}
		require.NoError(t, c.Put(&r, 1, nil, nil))
		assert.NoError(t, c.Check([]*Region{&r}))
		assert.Len(t, r.attached(), 1, "failures do not pile up")
	})
}

// granter refuses one generation, and records what it is asked for.
type granter struct {
	Control
	refuse uint64
	asked  []uint64
}

func (g *granter) RequestGrants(_ context.Context, requests []GrantRequest, each func(int, Grant, error)) error {
	for i, request := range requests {
		if g.asked = append(g.asked, request.Region.Gen); request.Region.Gen == g.refuse {
			each(i, Grant{}, errOpen)
		} else {
			each(i, Grant{Data: []byte("key")}, nil)
		}
	}
	return nil
}

func TestFillAsksOnlyForWhatIsMissing(t *testing.T) {
	var c Cache[string]
	regions, control := []*Region{{Gen: 1}, {Gen: 2}, {Gen: 3}}, &granter{refuse: 2}
	open := func(_ *Region, g Grant) (string, func(), error) { return string(g.Data), nil, nil }
	require.Equal(t, errOpen, c.Fill(t.Context(), control, regions, 0, open))
	control.refuse = 0
	require.NoError(t, c.Fill(t.Context(), control, regions, 0, open))
	assert.Equal(t, []uint64{1, 2, 3, 2}, control.asked)
	assert.Equal(t, "key", c.Value(regions[1]))
}
