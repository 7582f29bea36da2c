package staging

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/memreg"
)

// withPool runs f in virtual time, on a pool with that many buffers for each direction.
func withPool(t *testing.T, buffers uint64, f func(*testing.T, *Pool)) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPool(buffers * MinLimit)
		defer p.Close()
		f(t, p)
	})
}

// borrow returns nil if there is no buffer within d.
func borrow(q *Quota, dir Direction, d time.Duration) *Loan {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	loan, _ := q.Borrow(ctx, dir, func() {})
	return loan
}

func borrowAll(q *Quota, dir Direction) (loans []*Loan) {
	for loan := borrow(q, dir, time.Millisecond); loan != nil; loan = borrow(q, dir, time.Millisecond) {
		loans = append(loans, loan)
	}
	return loans
}

func returnAll(loans []*Loan) {
	for _, loan := range loans {
		loan.Return()
	}
}

func TestAPeerHoldsNoMoreThanRemainFree(t *testing.T) {
	withPool(t, 8, func(t *testing.T, p *Pool) {
		for _, dir := range []Direction{Sending, Receiving} {
			for _, want := range []int{4, 2, 1, 1, 0} {
				loans := borrowAll(p.NewQuota(), dir)
				assert.Len(t, loans, want)
				defer returnAll(loans)
			}
			assert.Zero(t, p.ledgers[dir].waiters.Len(), "those who gave up have left")
		}
	})
}

func TestWaitersAreServedOldestFirst(t *testing.T) {
	withPool(t, 1, func(t *testing.T, p *Pool) {
		first, served := borrow(p.NewQuota(), Sending, time.Second), make(chan int, 3)
		for i := range cap(served) {
			go func() {
				loan := borrow(p.NewQuota(), Sending, time.Second)
				served <- i
				loan.Return()
			}()
			synctest.Wait()
		}
		first.Return()
		assert.Equal(t, []int{0, 1, 2}, []int{<-served, <-served, <-served})
		synctest.Wait()
		assert.Len(t, p.free, 1, "they shared one buffer")
	})
}

func TestAStalledPeerDelaysOthersOnlyBriefly(t *testing.T) {
	withPool(t, 1, func(t *testing.T, p *Pool) {
		stalled, healthy := p.NewQuota(), p.NewQuota()
		defer borrow(stalled, Receiving, time.Second).Return()
		began, calls := time.Now(), 0
		loan, err := healthy.Borrow(t.Context(), Receiving, func() { calls++ })
		require.NoError(t, err)
		defer loan.Return()
		assert.InDelta(t, stalledAfter+recheck/2, time.Since(began), float64(recheck/2))
		assert.Positive(t, calls)
		assert.Nil(t, borrow(healthy, Receiving, time.Minute), "one each beyond the limit")
		assert.Nil(t, borrow(stalled, Receiving, time.Minute))
	})
}

func TestSurplusBuffersGoAfterAStall(t *testing.T) {
	withPool(t, 2, func(t *testing.T, p *Pool) {
		var loans []*Loan
		mapped := 0
		for range 20 {
			loan := borrow(p.NewQuota(), Sending, time.Second)
			require.NotNil(t, loan)
			loan.Region.OnRelease(func() { mapped-- })
			loans, mapped = append(loans, loan), mapped+1
		}
		returnAll(loans)
		assert.LessOrEqual(t, mapped, 2*p.capacity, "buffers that an idle pool keeps")
	})
}

func TestWindowsShareTheLimit(t *testing.T) {
	p := NewPool(MinLimit)
	window, err := p.NewWindow(MinLimit / 2)
	require.NoError(t, err)
	_, err = p.NewWindow(1)
	assert.ErrorContains(t, err, "Config.StagingBytes")
	_, err = p.Reserve(memreg.VRAM, MinLimit)
	assert.NoError(t, err, "each kind has its own account")
	window.Release()
	_, err = p.Reserve(memreg.DRAM, MinLimit/2)
	assert.NoError(t, err)
}
