package registry

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/alloc"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

const (
	timeout    = 10 * time.Second
	badAddress = 666
)

// fixture is a registry in virtual time, and its Inspector.
type fixture struct {
	*Registry
	t *testing.T
	// allocation stands for the GPU memory that is at every address now.
	allocation  int
	allocations backend.Cache[int]
	unreleased  chan struct{} // has an element for each admitted region
}

func (f *fixture) Admit(r, _ *backend.Region) error {
	if r.Addr == badAddress {
		return xfer.ErrInvalid
	}
	f.unreleased <- struct{}{}
	return f.allocations.Put(r, f.allocation, func() { <-f.unreleased }, nil)
}

func (f *fixture) SameMemory(a, b *backend.Region) bool {
	return f.allocations.Value(a) == f.allocations.Value(b)
}

func (*fixture) Remappable(*backend.Region) bool      { return false }
func (*fixture) Remapped() func(*backend.Region) bool { return nil }

func withRegistry(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, unreleased: make(chan struct{}, 100)}
		f.Registry = New(context.Background(), timeout, f)
		test(t, f)
	})
}

func (f *fixture) close() {
	assert.NoError(f.t, f.Close())
	assert.Empty(f.t, f.unreleased)
}

func span(kind memreg.Kind, addr, n uint64) memreg.List {
	return memreg.List{Kind: kind, Descs: []memreg.Desc{{Addr: addr, Len: n}}}
}

var page = span(memreg.DRAM, 4096, 4096)

func (f *fixture) live(list memreg.List) *region.Region {
	f.Live.RLock()
	defer f.Live.RUnlock()
	return f.Live.Exact(list.Kind, list.Descs[0])
}

func (f *fixture) register(list memreg.List) *region.Region {
	require.NoError(f.t, f.Register(Registration{List: list}))
	return f.live(list)
}

func (f *fixture) deregister(list memreg.List) error { return f.Deregister(f.t.Context(), list) }

// lease is that of a peer which answers each revocation with what it is sent.
func (f *fixture) lease(r *region.Region, direct bool) (*Lessee, chan<- error) {
	answers := make(chan error)
	l := f.NewLessee("tenant", func(revoked Revocation) error {
		assert.Equal(f.t, []uint64{r.Gen}, revoked.Gens)
		assert.GreaterOrEqual(f.t, revoked.LiveAt, r.Gen)
		return <-answers
	})
	require.True(f.t, l.Lease(r.Gen, func(*backend.Region) bool { return direct }))
	return l, answers
}

func TestListsTakeEffectWholeAndRepeatsAreCounted(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		defer f.close()
		bad := memreg.List{Descs: []memreg.Desc{page.Descs[0], {Addr: badAddress, Len: 1}}}
		assert.ErrorContains(t, f.Register(Registration{List: bad}), "descriptor 1")
		assert.Empty(t, f.unreleased)
		r := f.register(page)
		assert.Same(t, r, f.register(page))
		for range 2 {
			assert.ErrorIs(t, f.deregister(bad), xfer.ErrNotRegistered)
			assert.Same(t, r, f.live(page))
			assert.NoError(t, f.deregister(page))
		}
		assert.Empty(t, f.unreleased)
		assert.ErrorIs(t, f.deregister(page), xfer.ErrNotRegistered)
	})
}

func TestARegionDrainsUntilItsTransfersLeave(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		defer f.close()
		r := f.register(page)
		l, answers := f.lease(r, false)
		defer close(answers) // a lease that is not direct holds nothing up
		require.True(t, r.Gate.Enter())
		err := f.deregister(page)
		assert.ErrorIs(t, err, xfer.ErrHeld)
		assert.ErrorContains(t, err, "in this agent")
		assert.False(t, l.Lease(r.Gen, nil))
		assert.Len(t, f.unreleased, 1)
		r.Gate.Leave()
		assert.NoError(t, f.deregister(page))
		assert.Empty(t, f.unreleased)
	})
}

func TestADirectLeaseHoldsEveryOverlappingRange(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		defer f.close()
		l, answers := f.lease(f.register(page), true)
		for range 2 {
			err := f.deregister(page)
			assert.ErrorIs(t, err, xfer.ErrHeld)
			assert.ErrorContains(t, err, `peer "tenant"`)
		}
		relabelled := memreg.List{Descs: []memreg.Desc{{Addr: 4096, Len: 4096, Device: 3}}}
		overlapping := []memreg.List{page, page.Slice(100, 1), relabelled}
		for _, list := range overlapping {
			f.register(list)
			assert.ErrorIs(t, f.deregister(list), xfer.ErrHeld)
		}
		f.register(page.Slice(4096, 1))
		assert.NoError(t, f.deregister(page.Slice(4096, 1)), "a neighbour")

		answers <- nil
		synctest.Wait()
		assert.False(t, l.HoldsDirect())
		for _, list := range overlapping {
			assert.NoError(t, f.deregister(list), "the retry")
			assert.ErrorIs(t, f.deregister(list), xfer.ErrNotRegistered)
		}
	})
}

// Whether the second registration comes during the first Deregister or after it, the next one undoes it.
func TestARegistrationDuringAWaitCanBeUndone(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		defer f.close()
		_, answers := f.lease(f.register(page), true)
		first := make(chan error)
		go func() { first <- f.deregister(page) }()
		synctest.Wait()
		second := f.register(page)
		assert.ErrorIs(t, <-first, xfer.ErrHeld)
		answers <- nil
		assert.NoError(t, f.deregister(page))
		assert.True(t, second.Gate.Closed(), "Deregister returned nil, and peers can still reach the range")
	})
}

func TestALeaseThatIsGrantedDuringTheDropIsRevoked(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		defer f.close()
		r, revoked, done := f.register(page), false, make(chan error)
		l := f.NewLessee("tenant", func(Revocation) error {
			revoked = true
			return nil
		})
		l.Lease(r.Gen, func(*backend.Region) bool {
			go func() { done <- f.deregister(page) }()
			synctest.Wait()
			return true
		})
		assert.NoError(t, <-done)
		assert.True(t, revoked)
	})
}

func TestABrokenLinkHoldsUntilTheLesseeEnds(t *testing.T) {
	for _, ends := range []bool{true, false} {
		withRegistry(t, func(t *testing.T, f *fixture) {
			l, answers := f.lease(f.register(page), true)
			go func() { answers <- errors.New("the link is down") }()
			assert.ErrorIs(t, f.deregister(page), xfer.ErrHeld)
			if ends {
				l.End()
				assert.NoError(t, f.deregister(page))
				f.close()
			} else {
				assert.ErrorIs(t, f.Close(), xfer.ErrHeld)
				assert.Len(t, f.unreleased, 1)
			}
		})
	}
}

func TestFreeWaitsEveryTime(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		defer f.close()
		m, err := alloc.New(memreg.DRAM, 4096, 0)
		require.NoError(t, err)
		list := span(memreg.DRAM, m.Addr, m.Len)
		require.NoError(t, f.Register(Registration{List: list, Memory: m}))
		_, answers := f.lease(f.live(list), true)
		f.register(list.Slice(8, 8))
		assert.ErrorContains(t, f.Free(t.Context(), m), "by the registration")
		assert.NoError(t, f.deregister(list.Slice(8, 8)))
		for range 2 {
			assert.ErrorIs(t, f.Free(t.Context(), m), xfer.ErrHeld)
			m.Bytes[0]++ // still mapped
		}
		answers <- nil
		assert.NoError(t, f.Free(t.Context(), m))
		assert.ErrorIs(t, f.Free(t.Context(), m), xfer.ErrInvalid)
	})
}

func TestFreedVRAMIsDroppedUnderANewRegistration(t *testing.T) {
	withRegistry(t, func(t *testing.T, f *fixture) {
		defer f.close()
		whole := span(memreg.VRAM, 4096, 4096)
		part, apart := whole.Slice(100, 100), whole.Slice(8192, 100)
		old := []*region.Region{f.register(whole), f.register(part), f.register(apart)}
		f.allocation++
		fresh := f.register(whole)
		assert.Equal(t, []bool{true, true, false}, []bool{old[0].Gate.Closed(), old[1].Gate.Closed(), old[2].Gate.Closed()})
		assert.Greater(t, fresh.Gen, old[0].LiveAt.Load(), "it cannot stand in for the old memory")

		assert.NoError(t, f.deregister(part), "a late one")
		assert.NoError(t, f.deregister(whole), "a late one")
		assert.Same(t, fresh, f.live(whole))
		assert.NoError(t, f.deregister(whole))
		assert.Nil(t, f.live(whole))
	})
}
