package tests

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"

	"github.com/ferryxfer/ferry/backend/ucx"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/memreg"
)

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError)
	if cluster.IsChild() {
		cluster.Fake = cudafake.Inherit()
		cluster.Serve(nil)
		return
	}
	testenv.Loopback() // children inherit it
	cluster.Fake = cudafake.Choose()
	code := m.Run()
	if cluster.Fake != nil && cluster.Fake.Fault() != nil {
		fmt.Println("the fake GPU faulted:", cluster.Fake.Fault())
		code = 1
	}
	os.Exit(code)
}

func needFake(t *testing.T) {
	t.Helper()
	if cluster.Fake == nil {
		t.Skipf("it stages a machine that only the fake driver can be; set %s=0,1,2,3,4,5,6,7", cudafake.Env)
	}
}

var onVerbs = !strings.HasPrefix(cluster.UCXTransport, "tcp")

func needUCX(t testing.TB) {
	t.Helper()
	_, err := ucx.Version()
	testenv.Need(t, "UCX, which make test fetches", err)
}

// scaled shrinks a count or a size under -short, which is how make test runs the race detector.
func scaled(n int) int {
	if testing.Short() {
		return max(1, n/32)
	}
	return n
}

const (
	kib = 1 << 10
	mib = 1 << 20

	dram = memreg.DRAM
	vram = memreg.VRAM
)

type none = struct{}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
