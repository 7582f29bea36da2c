package cluster

import (
	"context"
	"errors"
	"runtime"
	"testing"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// NewStoragePair has one agent on both sides. The target's memory comes from
// create, and is filled and checked by transfers.
func NewStoragePair(t *testing.T, r Route, config agent.Config, create func(t *testing.T, size uint64) memreg.List) *Pair {
	t.Helper()
	us := NewNode(t, "initiator", Setup{Config: config})
	target := &Node{T: t, Name: us.Name, Host: &Host{Agent: us.Host.Agent, frees: map[uint64]func(){}}}
	// The storage belongs to t, not to a subtest, since it stays registered until the agent closes.
	target.Host.storage = func(size uint64) memreg.List {
		defer t.Cleanup(us.Close) // this runs before any cleanup that create adds
		return create(t, size)
	}
	return Join(t, r, us, target)
}

func (h *Host) fillStorage(a ContentArgs) error {
	data := make([]byte, a.List.Descs[0].Len)
	a.Content.Bytes()(data, 0)
	return h.transfer(xfer.Write, data, a.List)
}

func (h *Host) compareStorage(a ContentArgs) error {
	data := make([]byte, a.List.Descs[0].Len)
	if err := h.transfer(xfer.Read, data, a.List); err != nil {
		return err
	}
	defer runtime.KeepAlive(data)
	return rawmem.Check(memreg.DRAM, memreg.DescOf(data), a.Content.Bytes())
}

// transfer moves data to or from storage, which it registers for that time if nobody else has.
func (h *Host) transfer(op xfer.Op, data []byte, storage memreg.List) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	local, err := h.RegisterBytes(data)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.DeregisterMem(ctx, local)) }()
	if h.CheckRemoteMD(h.Name(), storage) != nil {
		if err := h.RegisterMem(storage); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, h.DeregisterMem(ctx, storage)) }()
	}
	req, err := h.CreateXferReq(op, local, storage, h.Name())
	if err != nil {
		return err
	}
	return errors.Join(h.PostXferReq(req), req.Wait(ctx), h.ReleaseXferReq(req))
}
