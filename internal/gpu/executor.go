package gpu

import (
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/memreg"
)

// Executor is the ordinal of the GPU that copies for one region of a plan's VRAM
// side. That side is the local one if it is VRAM. For a remote region it is -1 until Assign.
func (e *Engine) Executor(plan *backend.Plan, r *backend.Region) int {
	if plan.LocalKind == memreg.VRAM {
		return r.Device
	} else if ordinal, err := e.executors.Get(r); err == nil {
		return ordinal
	}
	return -1
}

// Assign settles which of our GPUs copies between our DRAM and r, unless that has been done.
func (e *Engine) Assign(r *backend.Region, ordinal int) {
	_ = e.executors.Put(r, ordinal, nil, nil) // it fails only if it is given an error
}

// Nearest is the ordinal of the GPU that should reach the one with that UUID: that
// one itself, unless this process works on others only. A context on another
// worker's GPU would take hundreds of MiB from it.
func Nearest(uuid string) int {
	driver, err := cuda.Open()
	if err != nil {
		return 0
	}
	ordinal, active := slices.IndexFunc(driver.Devices(), func(d cuda.Device) bool { return d.UUID == uuid }), cuda.InUse(driver)
	if len(active) == 0 || slices.Contains(active, ordinal) {
		return max(0, ordinal)
	}
	return active[0]
}

func vramSide(plan *backend.Plan) []*backend.Region {
	if plan.LocalKind == memreg.VRAM {
		return plan.Local
	}
	return plan.Remote
}

// Needs calls f for each region and each GPU that has to reach it, until f fails.
func (e *Engine) Needs(plan *backend.Plan, f func(r *backend.Region, remote bool, ordinal int) error) error {
	var scratch [8]int
	ordinals := scratch[:0]
	vram, other, vramIsRemote := plan.Local, plan.Remote, false
	if plan.LocalKind != memreg.VRAM {
		vram, other, vramIsRemote = other, vram, true
	}
	for _, r := range vram {
		ordinal := e.Executor(plan, r)
		if err := f(r, vramIsRemote, ordinal); err != nil {
			return err
		}
		if !slices.Contains(ordinals, ordinal) {
			ordinals = append(ordinals, ordinal)
		}
	}
	for _, ordinal := range ordinals {
		for _, r := range other {
			if err := f(r, !vramIsRemote, ordinal); err != nil {
				return err
			}
		}
	}
	return nil
}
