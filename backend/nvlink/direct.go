package nvlink

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/gpu"
	"github.com/ferryxfer/ferry/memreg"
)

// direct copies with our own GPU, to or from memory that it has mapped.
type direct struct{ conn *conn }

// Applies excludes ordinary DRAM of another process, which nothing can map.
func (d *direct) Applies(plan *backend.Plan) bool {
	return plan.RemoteKind == memreg.VRAM || d.conn.peer.SameProcess ||
		!slices.ContainsFunc(plan.Remote, func(r *backend.Region) bool { return !r.Shared })
}

func (d *direct) Check(plan *backend.Plan) error { return excuse(plan, d.conn.host.GPUs.Check(plan)) }

// excuse spares the log a fallback that nobody can avoid, and that stays on the GPU.
func excuse(plan *backend.Plan, err error) error {
	if err != nil && plan.LocalKind == memreg.VRAM && errors.Is(err, errSamePID) {
		return backend.Expected(err.Error())
	}
	return err
}

func (d *direct) Prepare(ctx context.Context, plan *backend.Plan) error {
	gpus := d.conn.host.GPUs
	nearest := map[string]int{}
	for _, r := range plan.Remote {
		if gpus.Executor(plan, r) >= 0 {
			continue
		} else if _, known := nearest[r.GPU]; !known {
			nearest[r.GPU] = gpu.Nearest(r.GPU)
		}
		gpus.Assign(r, nearest[r.GPU])
	}
	wanted := map[*gpu.Device][]*backend.Region{}
	if err := gpus.Needs(plan, func(r *backend.Region, remote bool, ordinal int) error {
		device, err := gpus.Device(ordinal)
		if err != nil {
			return err
		}
		if reach, _ := device.Reach(r); reach != nil {
			return nil
		}
		if remote {
			wanted[device] = append(wanted[device], r)
			return nil
		}
		return gpus.ReachHost(r, ordinal)
	}); err != nil {
		return err
	}
	for device, regions := range wanted {
		if err := d.conn.reach(ctx, device, regions); err != nil {
			return excuse(plan, err)
		}
	}
	return gpus.Lock(ctx, plan, false)
}

func (d *direct) Describe(plan *backend.Plan) backend.Info {
	gpus, vram := d.conn.host.GPUs, plan.Local[0]
	if plan.LocalKind != memreg.VRAM {
		vram = plan.Remote[0]
	}
	reach, _ := gpus.Opened(gpus.Executor(plan, vram)).Reach(plan.Remote[0])
	link := reach.Link
	info := backend.Info{Mechanism: "copy engine", Detail: reach.Detail, Latency: 9 * time.Microsecond, PerSegment: 3}
	if plan.LocalKind == memreg.DRAM {
		link = gpu.PCIe
	}
	if info.GBps = link.GBps; link.UsesKernel(plan) {
		info.Mechanism = "gather kernel"
	}
	return info
}

func (d *direct) Start(job *backend.Job) {
	job.ExpectSoon(gpu.Spin)
	d.conn.host.GPUs.Start(job)
}

func (d *direct) Cancel(job *backend.Job) { d.conn.host.GPUs.Cancel(job) }
