package tests

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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

func TestTheBackendSeamNamesNoInternalType(t *testing.T) {
	seam := []string{module + "backend", module + "xfer", module + "memreg"}
	exports := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		out, err := exec.Command("go", "list", "-export", "-f", "{{.Export}}", path).Output()
		testenv.Need(t, "the Go toolchain", err)
		return os.Open(strings.TrimSpace(string(out)))
	})
	for _, path := range seam {
		pkg, err := exports.Import(path)
		require.NoError(t, err)
		require.NotEmpty(t, pkg.Scope().Names())
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				for _, shown := range typesShownBy(object) {
					assert.NotContains(t, shown.String(), module+"internal/", "%s.%s", pkg.Name(), name)
				}
			}
		}
	}
}

// typesShownBy lists the types in the exported part of a declaration.
func typesShownBy(object types.Object) []types.Type {
	shown := []types.Type{types.Unalias(object.Type())}
	if _, declaresType := object.(*types.TypeName); !declaresType {
		return shown
	}
	for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
		if method.Obj().Exported() {
			shown = append(shown, method.Type())
		}
	}
	fields, isStruct := object.Type().Underlying().(*types.Struct)
	if !isStruct {
		return append(shown, object.Type().Underlying())
	}
	for field := range fields.Fields() {
		if field.Exported() || field.Embedded() {
			shown = append(shown, field.Type())
		}
	}
	return shown
}
