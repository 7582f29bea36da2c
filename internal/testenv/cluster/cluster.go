// Package cluster is the harness of the tests that run agents. A Node is an
// agent in this process or in a child, an Action is a function that runs there,
// a Buffer is memory whose contents are known, and a Pair moves and checks bytes.
package cluster

import (
	"cmp"
	"context"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/xfer"
)

// Fake is nil when the tests run on a real GPU.
var Fake *cudafake.Driver

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// Driver is the CUDA driver of this process, real or fake.
func Driver() cuda.Driver { return must(cuda.Open()) }

// Patience bounds waits that should end long before. It is no measure of speed.
const Patience = 60 * time.Second

// Deadline returns a context that ends after Patience.
func Deadline(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Within calls f with a context that ends after d.
func Within(d time.Duration, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return f(ctx)
}

// RequireTyped checks that err is an *xfer.Error that wraps sentinel and mentions the words.
func RequireTyped(t testing.TB, err, sentinel error, words ...string) {
	t.Helper()
	require.ErrorIs(t, err, sentinel)
	if _, fromChild := err.(childError); !fromChild { //nolint:errorlint // returned bare
		var typed *xfer.Error
		require.ErrorAs(t, err, &typed)
	}
	for _, word := range words {
		require.ErrorContains(t, err, word)
	}
}

// Eventually polls a condition, and fails the test if it is still false after Patience.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for start := time.Now(); !condition(); time.Sleep(2 * time.Millisecond) {
		require.Less(t, time.Since(start), Patience, "waiting for %s", what)
	}
}

// UCXTransport is the transport/device that UCX must choose. make test-rdma sets it.
var UCXTransport = cmp.Or(os.Getenv("FERRY_TEST_UCX_TRANSPORT"), "tcp/lo")
