package nvlink

import (
	"context"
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

func (d *direct) Check(plan *backend.Plan) error {
	return gpu.Needs(plan, func(r *backend.Region, _ bool, ordinal int) error {
		return checkReach(d.conn.host.GPUs.Opened(ordinal), r)
	})
}

func checkReach(device *gpu.Device, r *backend.Region) error {
	_, err := device.Reach(r)
	return err
}

func (d *direct) Prepare(ctx context.Context, plan *backend.Plan) error {
	gpus := d.conn.host.GPUs
	wanted := map[*gpu.Device][]*backend.Region{}
	if err := gpu.Needs(plan, func(r *backend.Region, remote bool, ordinal int) error {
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
			return err
		}
	}
	return nil
}

func (d *direct) Describe(plan *backend.Plan) backend.Info {
	vram := plan.Local[0]
	if plan.LocalKind != memreg.VRAM {
		vram = plan.Remote[0]
	}
	reach, _ := d.conn.host.GPUs.Opened(gpu.Executor(plan, vram)).Reach(plan.Remote[0])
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
