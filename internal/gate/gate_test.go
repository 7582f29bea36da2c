package gate

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryShutWaitsForTheLastUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Gate
		leave, shut := make(chan struct{}), make(chan struct{}, 3)
		require.True(t, g.Enter())
		require.True(t, g.Go(func() { <-leave }))
		for range cap(shut) {
			go func() {
				g.Shut()
				shut <- struct{}{}
			}()
		}
		synctest.Wait()
		assert.True(t, g.Closed())
		assert.False(t, g.Enter())
		assert.False(t, g.Go(func() { t.Error("it ran behind a closed gate") }))
		g.Leave()
		synctest.Wait()
		assert.Empty(t, shut)
		close(leave)
		synctest.Wait()
		assert.Len(t, shut, cap(shut))
		assert.False(t, g.Occupied())
	})
}

func TestNobodyIsInsideAfterShut(t *testing.T) {
	for range 2000 {
		var g Gate
		var inside atomic.Int32
		var all sync.WaitGroup
		for range 3 {
			all.Go(func() {
				for g.Enter() {
					inside.Add(1)
					runtime.Gosched()
					inside.Add(-1)
					g.Leave()
				}
			})
			all.Go(func() {
				runtime.Gosched()
				g.Shut()
				assert.Zero(t, inside.Load())
			})
		}
		all.Wait()
	}
}
