// Package diagnose describes what this host offers ferry, and what to do about what it lacks.
package diagnose

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ferryxfer/ferry/backend/ucx"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/topo"
	"github.com/ferryxfer/ferry/memreg"
)

// Host is the result of a survey.
type Host struct {
	BootID   string     `json:"boot_id"`
	GPUs     []GPU      `json:"gpus"`
	NICs     []topo.NIC `json:"rdma_devices"`
	UCX      string     `json:"ucx_version"`
	Backends []Backend  `json:"backends"`
}

// GPU is one device, in the order of its ordinal.
type GPU struct {
	Name      string `json:"name"`
	UUID      string `json:"uuid"`
	PCI       string `json:"pci"`
	Multicast bool   `json:"multicast"`
	topo.Rates
	Links []topo.Link `json:"links"` // to each GPU
}

// Backend says whether one can run, and what holds it back.
type Backend struct {
	Name     string    `json:"name"`
	Usable   bool      `json:"usable"`
	Problems []Problem `json:"problems"`
}

// Problem is a cause and its remedy.
type Problem struct {
	Why string `json:"why"`
	Fix string `json:"fix"`
}

func (b *Backend) problem(fatal bool, why any, fix string) {
	b.Usable, b.Problems = b.Usable && !fatal, append(b.Problems, Problem{fmt.Sprint(why), fix})
}

func read(path string) string {
	text, _ := os.ReadFile(path) // a missing file reads as empty
	return strings.TrimSpace(string(text))
}

// Survey looks at this host. It sends nothing, and makes no CUDA context.
func Survey() *Host {
	h := &Host{BootID: read("/proc/sys/kernel/random/boot_id"), GPUs: []GPU{}, NICs: append([]topo.NIC{}, topo.NICs("/sys")...)}
	for _, name := range []string{"nvlink", "shm", "ucx", "tcp"} {
		h.Backends = append(h.Backends, Backend{name, true, []Problem{}})
	}
	h.surveyGPUs(&h.Backends[0])
	surveyProcesses(&h.Backends[1])
	h.surveyRDMA(&h.Backends[2])
	return h
}

func (h *Host) surveyGPUs(b *Backend) {
	driver, err := cuda.Open()
	if err != nil {
		b.problem(true, err, "install the NVIDIA driver; start a container with --gpus all and NVIDIA_DRIVER_CAPABILITIES=compute,utility")
		return
	}
	for i, d := range driver.Devices() {
		gpu := GPU{Name: d.Name, UUID: d.UUID, PCI: d.PCI, Multicast: d.Multicast, Rates: topo.RatesOf(d.UUID)}
		for j, other := range driver.Devices() {
			link := topo.Link{Via: "self"}
			if j != i {
				link = topo.Between(d.UUID, other.UUID)
			}
			if gpu.Links = append(gpu.Links, link); link.NoPeerAccess != "" && j > i {
				b.problem(false, fmt.Sprintf("GPUs %d and %d have no peer access, so copies between them are staged: %s", i, j, link.NoPeerAccess),
					"place workers that talk on GPUs that NVLink or one PCIe switch joins")
			}
		}
		if h.GPUs = append(h.GPUs, gpu); gpu.Degraded != "" {
			b.problem(false, fmt.Sprintf("GPU %d: %s", i, gpu.Degraded), "see nvidia-smi -q and nvidia-smi nvlink --status")
		}
	}
}

func surveyProcesses(b *Backend) {
	const fix = "grant CAP_SYS_PTRACE (--cap-add SYS_PTRACE), or use Alloc memory"
	const slower = ", so large blocks of ordinary memory are copied twice"
	var local [1]byte
	iov := []unix.Iovec{{Base: &local[0], Len: 1}}
	header, capabilities := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	mayTrace := unix.Capget(&header, &capabilities[0]) == nil && capabilities[0].Effective&(1<<unix.CAP_SYS_PTRACE) != 0
	if _, err := unix.ProcessVMReadv(os.Getpid(), iov, nil, 0); err != nil {
		b.problem(false, fmt.Sprint("process_vm_readv is denied (", err, ")", slower), fix)
	} else if scope := read("/proc/sys/kernel/yama/ptrace_scope"); scope == "3" || scope > "0" && !mayTrace {
		b.problem(false, "kernel.yama.ptrace_scope is "+scope+slower, fix)
	}
}

func (h *Host) surveyRDMA(b *Backend) {
	var err error
	if h.UCX, err = ucx.Version(); err != nil {
		why, fix, _ := strings.Cut(err.Error(), ": install")
		b.problem(true, why, "install"+fix)
	}
	if err := ucx.CheckDevices(); err != nil {
		b.problem(true, err, "hosts are joined by tcp instead; if there is a card, see ibv_devinfo")
		return
	}
	if _, err := os.Stat("/dev/infiniband"); err != nil {
		b.problem(true, err, "start a container with --device /dev/infiniband, or request an RDMA resource in Kubernetes")
	}
	if err := ucx.CheckLockLimit(); err != nil {
		b.problem(false, err, "start a container with --ulimit memlock=-1")
	}
	if len(h.GPUs) > 0 && read("/sys/module/nvidia_peermem/initstate") == "" {
		b.problem(false, "nvidia-peermem is not loaded, so VRAM is staged unless the kernel and the driver have dma-buf", "modprobe nvidia-peermem")
	}
}

// End is one side of a transfer.
type End struct {
	*Host
	Kind memreg.Kind
	GPU  int
}

func (e End) String() string {
	if e.Kind == memreg.DRAM {
		return "host"
	}
	return fmt.Sprint("GPU ", e.GPU)
}

// Ends lists the host's memory and each GPU's.
func (h *Host) Ends() []End {
	ends := []End{{Host: h}}
	for i := range h.GPUs {
		ends = append(ends, End{h, memreg.VRAM, i})
	}
	return ends
}

// Link names the hardware between two ends, and gives its rate in GB/s, or zero if that is unknown.
func Link(a, b End) (name string, gbps float64) {
	var gpus []GPU
	for _, e := range []End{a, b} {
		if e.Kind == memreg.VRAM {
			gpus = append(gpus, e.GPUs[e.GPU])
		}
	}
	fastest := func(nics []topo.NIC) float64 {
		return slices.MaxFunc(nics, func(x, y topo.NIC) int { return int(x.GBps - y.GBps) }).GBps
	}
	switch {
	case a.BootID != b.BootID && len(a.NICs) > 0 && len(b.NICs) > 0:
		return "RDMA", min(fastest(a.NICs), fastest(b.NICs))
	case a.BootID != b.BootID:
		return "network", 0
	case len(gpus) == 0:
		return "memory", 0
	case len(gpus) == 2 && gpus[0].UUID == gpus[1].UUID:
		return "GPU memory", gpus[0].Copy
	case len(gpus) == 2 && topo.Between(gpus[0].UUID, gpus[1].UUID).NVLink:
		return "NVLink", min(gpus[0].NVLink, gpus[1].NVLink)
	}
	return "PCIe", min(gpus[0].PCIe, gpus[len(gpus)-1].PCIe)
}
