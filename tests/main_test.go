package tests

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/ferryxfer/ferry/backend/ucx"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/testenv"
)

// fake is nil when the tests run on a real GPU.
var fake *cudafake.Driver

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError)
	if os.Getenv(nodeEnv) != "" {
		fake = cudafake.Inherit()
		serveNode()
		return
	}
	testenv.Loopback() // children inherit it
	fake = cudafake.Choose()
	code := m.Run()
	if fake != nil && fake.Fault() != nil {
		fmt.Println("the fake GPU faulted:", fake.Fault())
		code = 1
	}
	os.Exit(code)
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func driver() cuda.Driver { return must(cuda.Open()) }

func needFake(t *testing.T) {
	t.Helper()
	if fake == nil {
		t.Skipf("it stages a machine that only the fake driver can be; set %s=0,1,2,3,4,5,6,7", cudafake.Env)
	}
}

// ucxTransport is the transport/device that UCX must choose. make test-rdma sets it.
var (
	ucxTransport = cmp.Or(os.Getenv("FERRY_TEST_UCX_TRANSPORT"), "tcp/lo")
	onVerbs      = !strings.HasPrefix(ucxTransport, "tcp")
)

func needUCX(t testing.TB) {
	t.Helper()
	_, err := ucx.Version()
	testenv.Need(t, "UCX, which make test fetches", err)
}

// patience bounds waits that should end long before. It is no measure of speed.
const patience = 60 * time.Second

func deadline(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

// scaled shrinks a count or a size under -short, which is how make test runs the race detector.
func scaled(n int) int {
	if testing.Short() {
		return max(1, n/32)
	}
	return n
}
