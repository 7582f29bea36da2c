// Package testenv is for tests that need more than Go.
package testenv

import (
	"cmp"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Loopback keeps the agents of this process and its children off the real network.
func Loopback() {
	if err := errors.Join(
		os.Setenv("FERRY_LISTEN", "127.0.0.1:0"),
		os.Setenv("UCX_NET_DEVICES", cmp.Or(os.Getenv("UCX_NET_DEVICES"), "lo")),
	); err != nil {
		panic(err)
	}
}

// Need skips a test that lacks something which make test provides. In CI that is a failure.
func Need(t testing.TB, what string, err error) {
	t.Helper()
	if err != nil && os.Getenv("CI") == "" {
		t.Skipf("it needs %s: %v", what, err)
	} else if err != nil {
		t.Fatalf("it needs %s: %v", what, err)
	}
}

// CompileAgainst compiles C++ with the headers in the directory that a variable names.
func CompileAgainst(t *testing.T, variable, source string) {
	t.Helper()
	_, err := os.Stat(os.Getenv(variable))
	Need(t, "the headers that make test puts in "+variable, err)
	file := filepath.Join(t.TempDir(), "check.cc")
	if err := os.WriteFile(file, []byte(signatures+source), 0o600); err != nil {
		t.Fatal(err)
	}
	out, err := exec.CommandContext(t.Context(), "g++", "-std=c++17", "-fsyntax-only", "-I.", "-I"+os.Getenv(variable), file).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

// signatures defines alike, which compares how two functions pass their arguments and results.
const signatures = `
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <type_traits>
template <class T> constexpr size_t size() { if constexpr (std::is_void_v<T>) return 0; else return sizeof(T); }
template <class R, class... A, class S, class... B> constexpr bool alike(R (*)(A...), S (*)(B...)) {
  return size<R>() == size<S>() && ((sizeof(A) == sizeof(B)) && ...);
}
`
