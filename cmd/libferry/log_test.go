//go:build cgo

package main

import (
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/grpclog"
)

func TestEveryLoggerSurvivesABrokenStderr(t *testing.T) {
	if os.Getenv("FERRY_TEST_LOGGING") != "" {
		slog.Info("below the level")
		slog.With("agent", "a").Warn("from slog", "count", 2)
		log.Print("from log")
		grpclog.Error("from grpc")
		flushLogs()
		return
	}
	child := func() *exec.Cmd {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), "FERRY_TEST_LOGGING=1")
		return cmd
	}
	out, err := child().CombinedOutput()
	require.NoError(t, err)
	require.Regexp(t, `^from slog agent="a" count="2"\nfrom log\n.*from grpc\n`, string(out))

	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer writer.Close()
	require.NoError(t, reader.Close())
	cmd := child()
	cmd.Stderr = writer
	require.NoError(t, cmd.Run())
}

func TestLinesThatNobodyTakesAreBoundedAndCounted(t *testing.T) {
	ferry_queue_logs(10)
	defer ferry_set_log(30, nil, 0)
	for range maxLines + 5 {
		slog.Error("again")
	}
	logs.Lock()
	defer logs.Unlock()
	var lines []string
	for l, ok := nextLine(); ok; l, ok = nextLine() {
		lines = append(lines, fmt.Sprint(l.level, " ", l.text))
	}
	require.Equal(t, []string{"40 again", "30 ferry: 5 log lines were dropped"}, lines[maxLines-1:])
}
