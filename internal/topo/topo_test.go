//go:build cgo

package topo

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/testenv"
)

// stub compiles a library from testdata/nvml.c.
func stub(t *testing.T, defines ...string) nvmlSource {
	library := filepath.Join(t.TempDir(), "libnvidia-ml.so.1")
	out, err := exec.CommandContext(t.Context(), "gcc", append(defines, "-shared", "-fPIC", "-o", library, "testdata/nvml.c")...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return nvmlSource{library}
}

func TestDeclarations(t *testing.T) {
	testenv.CompileAgainst(t, "FERRY_TEST_NVML_HEADERS", `
#include <nvml.h>
#include "abi.h"
#define X(name, value) static_assert(name == value, #name);
FERRY_NVML_CONSTANTS(X)
#undef X
#define X(name, params, args) static_assert(alike((int (*) params)nullptr, name), #name);
FERRY_NVML_FUNCTIONS(X)
static_assert(sizeof(gpu_handle) == sizeof(nvmlDevice_t) && sizeof(int) == sizeof(nvmlEnableState_t));
static_assert(sizeof(int) == sizeof(nvmlGpuP2PStatus_t) && sizeof(int) == sizeof(nvmlGpuTopologyLevel_t));
`)
}

func TestRatesFromNVML(t *testing.T) {
	source := stub(t)
	assert.Equal(t, Rates{Copy: 1600, NVLink: 400, PCIe: 63.04, Degraded: "2 of its 18 NVLinks are down"}, source.Rates("a"))
	assert.Zero(t, source.Rates("c"))
	assert.Equal(t, Rates{PCIe: 63.04, Degraded: "its PCIe link has 8 of 16 lanes"}, stub(t, "-DOLD", "-DLANES=8").Rates("a"), "it lacks two functions")
}

func TestLinksFromNVML(t *testing.T) {
	source := stub(t)
	_, err := source.Between("a", "c")
	require.EqualError(t, err, "NVML does not see c")

	link, err := source.Between("a", "b")
	require.NoError(t, err)
	assert.Equal(t, Link{NVLink: true, Via: "NVLink"}, link)

	link, err = stub(t, "-DNVLINK_STATUS=5").Between("a", "b")
	require.NoError(t, err)
	assert.Equal(t, Link{Via: "PCIe, across CPU sockets", NoPeerAccess: "the chipset does not support it"}, link)
}

func TestWithoutNVML(t *testing.T) {
	for _, source := range []nvmlSource{stub(t, "-DINIT=9"), {filepath.Join(t.TempDir(), "absent.so")}} {
		_, err := source.Between("a", "b")
		require.ErrorContains(t, err, "NVML is unavailable")
		assert.Zero(t, source.Rates("a"))
	}
	assert.Contains(t, Between("GPU-none", "GPU-other").Via, "unknown type", "the real library, present or not")
}

func TestNearestNIC(t *testing.T) {
	sysfs := t.TempDir()
	place := func(name, path string) {
		path = filepath.Join(sysfs, "devices", path)
		require.NoError(t, os.MkdirAll(path, 0o700))
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(sysfs, name)), 0o700))
		require.NoError(t, os.Symlink(path, filepath.Join(sysfs, name)))
	}
	for _, nic := range [][3]string{{"mlx5_0", "pci0/switch0/a", "4: ACTIVE"}, {"mlx5_1", "pci0/switch1/a", "4: ACTIVE"}, {"mlx5_2", "pci0/switch1/b", "1: DOWN"}} {
		dir := filepath.Join("class/infiniband", nic[0])
		place(dir+"/device", nic[1])
		require.NoError(t, os.MkdirAll(filepath.Join(sysfs, dir, "ports/1"), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(sysfs, dir, "ports/1/state"), []byte(nic[2]+"\n"), 0o600))
	}
	place("bus/pci/devices/0000:3b:00.0", "pci0/switch1/gpu")

	nics := NICs(sysfs)
	require.Len(t, nics, 2)
	near := Nearest(sysfs, nics, []string{"0000:3B:00.0"})
	require.Len(t, near, 1)
	assert.Equal(t, "mlx5_1:1", near[0].Name)
	assert.Equal(t, nics, Nearest(sysfs, nics, nil))
}
