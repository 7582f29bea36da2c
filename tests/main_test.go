package tests

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/backend/ucx"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
)

const fakeGPUsEnv = "FERRY_TEST_FAKE_GPUS"

// fake is nil when the tests run on a real GPU.
var fake *cudafake.Driver

func TestMain(m *testing.M) {
	for name, value := range map[string]string{"FERRY_LISTEN": "127.0.0.1:0", "UCX_NET_DEVICES": cmp.Or(os.Getenv("UCX_NET_DEVICES"), "lo")} {
		check(os.Setenv(name, value))
	}
	slog.SetLogLoggerLevel(slog.LevelError)
	chooseDriver()
	if os.Getenv(nodeEnv) != "" {
		serveNode()
		return
	}
	code := m.Run()
	if fake != nil && fake.Fault() != nil {
		fmt.Println("the fake GPU faulted:", fake.Fault())
		code = 1
	}
	os.Exit(code)
}

func chooseDriver() {
	list := os.Getenv(fakeGPUsEnv)
	if list == "" {
		if os.Getenv(nodeEnv) != "" {
			return // the real one, but only when it is needed
		} else if _, err := cuda.Open(); err == nil {
			return
		}
		list = "0,1,2,3,4,5,6,7"
		check(os.Setenv(fakeGPUsEnv, list))
	}
	var visible []int
	for gpu := range strings.SplitSeq(list, ",") {
		visible = append(visible, must(strconv.Atoi(gpu)))
	}
	fake = cudafake.New(visible...)
	fake.Install()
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
		t.Skipf("it stages a machine that only the fake driver can be; set %s=0,1,2,3,4,5,6,7", fakeGPUsEnv)
	}
}

// need skips a test that lacks something which make test provides. In CI that is a failure.
func need(t testing.TB, what string, err error) {
	t.Helper()
	if err != nil && os.Getenv("CI") == "" {
		t.Skipf("it needs %s: %v", what, err)
	}
	require.NoError(t, err, "it needs %s", what)
}

// ucxTransport is the transport/device that UCX must choose. make test-rdma sets it.
var (
	ucxTransport = cmp.Or(os.Getenv("FERRY_TEST_UCX_TRANSPORT"), "tcp/lo")
	onVerbs      = !strings.HasPrefix(ucxTransport, "tcp")
)

func needUCX(t testing.TB) {
	t.Helper()
	_, err := ucx.Version()
	need(t, "UCX, which make test fetches", err)
}

// patience bounds waits that should end long before. It is no measure of speed.
const patience = 90 * time.Second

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
