//go:build cgo

package topo

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fakeNVML has two GPUs. Any method that it lacks panics, as the real library would after a failed Init.
type fakeNVML struct {
	nvml.Interface
	init nvml.Return
	gpu  fakeGPU
}

type fakeGPU struct {
	nvml.Device
	status map[nvml.GpuP2PCapsIndex]nvml.GpuP2PStatus
}

func (f fakeNVML) Init() nvml.Return   { return f.init }
func (fakeNVML) Shutdown() nvml.Return { return nvml.SUCCESS }

func (f fakeNVML) DeviceGetHandleByUUID(string) (nvml.Device, nvml.Return) {
	return f.gpu, nvml.SUCCESS
}

func (g fakeGPU) GetP2PStatus(_ nvml.Device, index nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
	return g.status[index], nvml.SUCCESS
}

func (fakeGPU) GetTopologyCommonAncestor(nvml.Device) (nvml.GpuTopologyLevel, nvml.Return) {
	return nvml.TOPOLOGY_SYSTEM, nvml.SUCCESS
}

func (fakeGPU) GetMemoryBusWidth() (uint32, nvml.Return)             { return 5120, nvml.SUCCESS }
func (fakeGPU) GetMaxClockInfo(nvml.ClockType) (uint32, nvml.Return) { return 2500, nvml.SUCCESS }
func (fakeGPU) GetMaxPcieLinkGeneration() (int, nvml.Return)         { return 5, nvml.SUCCESS }
func (fakeGPU) GetMaxPcieLinkWidth() (int, nvml.Return)              { return 16, nvml.SUCCESS }
func (fakeGPU) GetCurrPcieLinkWidth() (int, nvml.Return)             { return 16, nvml.SUCCESS }
func (fakeGPU) GetCudaComputeCapability() (int, int, nvml.Return)    { return 9, 0, nvml.SUCCESS }

func (fakeGPU) GetNvLinkState(link int) (nvml.EnableState, nvml.Return) {
	return nvml.EnableState(min(link/2, 1)), nvml.SUCCESS
}

func TestRatesFromNVML(t *testing.T) {
	assert.Equal(t, Rates{Copy: 1600, NVLink: 400, PCIe: 63.04, Degraded: "2 of its 18 NVLinks are down"}, nvmlSource{fakeNVML{}}.Rates("a"))
}

func TestLinksFromNVML(t *testing.T) {
	link, err := nvmlSource{fakeNVML{}}.Between("a", "b")
	require.NoError(t, err)
	assert.Equal(t, Link{NVLink: true, Via: "NVLink"}, link)

	link, err = nvmlSource{fakeNVML{gpu: fakeGPU{status: map[nvml.GpuP2PCapsIndex]nvml.GpuP2PStatus{
		nvml.P2P_CAPS_INDEX_NVLINK: nvml.P2P_STATUS_NOT_SUPPORTED, nvml.P2P_CAPS_INDEX_READ: nvml.P2P_STATUS_CHIPSET_NOT_SUPPORTED,
	}}}}.Between("a", "b")
	require.NoError(t, err)
	assert.Equal(t, Link{Via: "PCIe, across CPU sockets", NoPeerAccess: "the chipset does not support it"}, link)

	_, err = nvmlSource{fakeNVML{init: nvml.ERROR_LIBRARY_NOT_FOUND}}.Between("a", "b")
	require.ErrorContains(t, err, "NVML is unavailable")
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
