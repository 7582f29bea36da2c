package tests

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/testenv"
)

// The module in testdata/outside has a peer backend and a store, and can import nothing internal.
func TestOutsideBackendsPassTheSuite(t *testing.T) {
	_, err := exec.LookPath("go")
	testenv.Need(t, "the Go toolchain", err)
	dir, checkout := t.TempDir(), must(filepath.Abs(".."))
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/outside")))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.sum"), must(os.ReadFile("../go.sum")), 0o600))
	for _, args := range [][]string{
		{"mod", "edit", "-replace", strings.TrimSuffix(module, "/") + "=" + checkout},
		{"test", "-count=1", "-timeout=5m", "."},
	} {
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOFLAGS=-mod=mod", "GOWORK=off")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
}
