// Package program tests a main package by running its test binary as the program.
package program

import (
	"bufio"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/testenv"
)

const asProgram = "FERRY_TEST_AS_PROGRAM"

// Main is the package's TestMain. The program gets the fake GPUs if there is no real one.
func Main(m *testing.M, main func()) {
	if os.Getenv(asProgram) != "" {
		cudafake.Inherit()
		main()
		return
	}
	testenv.Loopback()
	cudafake.Choose()
	m.Run()
}

func command(t *testing.T, args string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(self, strings.Fields(args)...)
	cmd.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

// Run returns all that the program prints. It must succeed.
func Run(t *testing.T, args string) string {
	t.Helper()
	out, err := command(t, args).CombinedOutput()
	require.NoError(t, err, "%s: %s", args, out)
	return string(out)
}

// Fail is Run for a program that must exit with status 1.
func Fail(t *testing.T, args string) string {
	t.Helper()
	out, err := command(t, args).CombinedOutput()
	require.EqualError(t, err, "exit status 1", "%s: %s", args, out)
	return string(out)
}

// Serve starts the program and returns its first line. It must succeed by the end of the test.
func Serve(t *testing.T, args string) string {
	t.Helper()
	cmd := command(t, args)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		if t.Failed() {
			require.NoError(t, cmd.Process.Kill())
		}
		require.NoError(t, cmd.Wait())
	})
	line, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	return line
}
