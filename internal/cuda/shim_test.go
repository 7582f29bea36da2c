//go:build cgo

package cuda

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryCallIsRelaxedAndRestoresTheThread(t *testing.T) {
	program := filepath.Join(t.TempDir(), "guest")
	for _, argv := range [][]string{{"cc", "-o", program, "testdata/guest.c", "-ldl"}, {program}} {
		out, err := exec.CommandContext(t.Context(), argv[0], argv[1:]...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		t.Logf("%s", out)
	}
}
