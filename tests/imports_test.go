package tests

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/testenv"
)

const module = "github.com/ferryxfer/ferry/"

func goList(t *testing.T, args ...string) string {
	out, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	testenv.Need(t, "the Go toolchain", err)
	return strings.ReplaceAll(string(out), module, "")
}

func TestImportsPointDownward(t *testing.T) {
	layers := []string{"cmd", "examples", "group", "metrics", "backendtest", "agent", "backend", "metadata", "xfer", "memreg"}
	layer := func(path string) int {
		if path == "backend/backendtest" { // it drives backends through agents
			return slices.Index(layers, "backendtest")
		}
		return slices.Index(layers, strings.Split(path, "/")[0])
	}
	for line := range strings.Lines(goList(t, "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...")) {
		paths := strings.Fields(line)
		for _, imported := range paths[1:] {
			assert.False(t, layer(imported) >= 0 && layer(imported) < layer(paths[0]), "%s imports %s", paths[0], imported)
			assert.False(t, strings.HasPrefix(paths[0], "examples/") && strings.HasPrefix(imported, "internal/"), "%s imports %s", paths[0], imported)
		}
	}
}

func TestAgentLinksNeitherEtcdNorPrometheus(t *testing.T) {
	assert.NotRegexp(t, "etcd|grpc|prometheus|testify", goList(t, "-deps", module+"agent"))
}
