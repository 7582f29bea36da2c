package link

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Nothing here is bound or dialled.
func TestAdvertisedAddresses(t *testing.T) {
	for _, c := range []struct{ advertise, want []string }{
		{nil, []string{"127.0.0.1:7"}},
		{[]string{"a.invalid", "b.invalid:9", "::1", "[::1]"}, []string{"a.invalid:7", "b.invalid:9", "[::1]:7", "[::1]:7"}},
	} {
		a, err := newAddresses(netip.MustParseAddrPort("[::ffff:127.0.0.1]:7"), c.advertise)
		require.NoError(t, err)
		list, changed := a.current()
		assert.Equal(t, c.want, list)
		assert.False(t, changed)
		assert.Equal(t, []string{"127.0.0.1:7"}, a.own)
		a.close()
	}
}

func TestRefusedNeedsAnAnswerFromEveryAddress(t *testing.T) {
	assert.True(t, Refused(syscall.ENOENT))
	assert.True(t, Refused(fmt.Errorf("dialling: %w", dialErrors{syscall.ECONNREFUSED, ErrRestarted})))
	assert.False(t, Refused(fmt.Errorf("dialling: %w", dialErrors{syscall.ECONNREFUSED, context.DeadlineExceeded})))
	assert.False(t, Refused(syscall.EHOSTUNREACH))
	assert.False(t, Refused(nil))
}
