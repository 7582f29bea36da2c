package agent

import (
	"bytes"
	"slices"

	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// GetLocalMD returns the blob that a peer loads to reach this agent and all its
// regions. Whoever has it can read and write the agent's registered memory.
func (a *Agent) GetLocalMD() ([]byte, error) { return a.localMD(nil) }

// GetLocalPartialMD is GetLocalMD for the regions that overlap list, which a peer
// adds to those that it knows. An empty list gives only what is needed to connect.
// It saves space; it does not keep its holder from other regions.
func (a *Agent) GetLocalPartialMD(list memreg.List) ([]byte, error) { return a.localMD(&list) }

func (a *Agent) localMD(scope *memreg.List) (blob []byte, err error) {
	err = a.do("get metadata", "", func() error {
		blob, err = a.encodeMD(scope)
		return err
	})
	return blob, err
}

func (a *Agent) encodeMD(scope *memreg.List) ([]byte, error) {
	if latest := a.latestMD.Load(); scope == nil && latest != nil && latest.seq == a.memory.current() {
		return bytes.Clone(latest.blob), nil
	}
	md := &metadata.Metadata{Card: a.card, Token: a.id.Token, Socket: a.socket, Addrs: a.addrs, Partial: scope != nil}
	regions, err := a.memory.snapshot(md, scope)
	if err != nil {
		return nil, err
	}
	md.SetRegions(regions)
	blob := metadata.Encode(md)
	if len(blob) > metadata.MaxSize {
		return nil, xfer.Errorf(xfer.ErrLimit, "%d bytes of metadata; the most is %d: use shorter labels, or partial metadata",
			len(blob), metadata.MaxSize)
	} else if scope == nil {
		a.latestMD.Store(&encodedMD{md.Seq, bytes.Clone(blob)})
	}
	return blob, nil
}

// encodedMD spares callers that ask for the metadata with every message its encoding.
type encodedMD struct {
	seq  uint64
	blob []byte
}

func (m *memory) current() uint64 {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.seq
}

// snapshot fills in md's Seq and Scope, and returns the regions that belong in it.
func (m *memory) snapshot(md *metadata.Metadata, scope *memreg.List) ([]*memreg.Region, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if md.Seq = m.seq; scope != nil {
		if err := xfer.CheckList(*scope, &m.table); err != nil {
			return nil, err
		}
		for _, d := range scope.Descs {
			if d.Len > 0 {
				md.Scope = append(md.Scope, metadata.RangeOf(scope.Kind, d))
			}
		}
	}
	return slices.Collect(md.Covered(&m.table)), nil
}

// LoadRemoteMD makes a peer's regions usable, and returns its name. It does not connect.
//
// Newer metadata from the same agent updates what is known without disturbing
// transfers. Metadata from a restarted agent replaces it, and requests that were
// made for the old one fail as stale.
func (a *Agent) LoadRemoteMD(blob []byte) (name string, err error) {
	err = a.do("load metadata", "", func() error {
		name, err = a.loadMD(blob, "")
		return err
	})
	return name, err
}

// loadMD insists on the agent named want, unless that is empty.
func (a *Agent) loadMD(blob []byte, want string) (name string, err error) {
	md, err := metadata.Decode(blob)
	switch {
	case err != nil:
	case want != "" && md.Card.Name != want:
		err = xfer.Errorf(xfer.ErrUnknownPeer, "the metadata there is that of %q", md.Card.Name)
	case md.Card.Incarnation == a.id.ID: // the agent always knows itself
	case md.Card.Name == a.card.Name:
		err = xfer.Errorf(xfer.ErrInvalid, "it is from another agent that is also named %q", a.card.Name)
	default:
		err = a.load(md)
	}
	if err != nil {
		return "", err
	}
	return md.Card.Name, nil
}

func (a *Agent) load(md *metadata.Metadata) error {
	p, err := a.meet(&md.Card, true)
	if err != nil {
		return err
	}
	defer p.unclaim()
	p.loading.Lock()
	defer p.loading.Unlock()
	if retired := p.view.load(md); len(retired) > 0 {
		a.background.Go(func() { p.view.release(retired) })
	}
	p.setContact(md)
	return nil
}

// InvalidateRemoteMD forgets a peer's regions and unmaps them. Its requests in
// progress, and any that are posted later, fail as stale.
func (a *Agent) InvalidateRemoteMD(name string) error {
	return a.do("invalidate metadata", name, func() error {
		if name == a.card.Name {
			return xfer.Errorf(xfer.ErrInvalid, "an agent cannot forget itself")
		}
		a.directory.Unfollow(name)
		p, err := a.peer(name)
		if err == nil {
			p.forget()
		}
		return err
	})
}

func (p *peer) forget() {
	p.invalidate(xfer.Errorf(xfer.ErrStale, "its metadata was invalidated"))
	p.agent.peers.dropIfUnused(p)
}

// CheckRemoteMD returns nil if the peer's metadata is loaded and covers list, which may
// be empty, and the peer is not known to have exited or restarted.
func (a *Agent) CheckRemoteMD(name string, list memreg.List) error {
	return a.do("check metadata", name, func() error {
		p, err := a.loadedPeer(name)
		if err == nil {
			err = p.failure()
		}
		if err != nil {
			return err
		}
		p.view.mu.RLock()
		defer p.view.mu.RUnlock()
		return xfer.CheckList(list, &p.view.table)
	})
}

// RegionInfo describes one of a peer's regions.
type RegionInfo struct {
	memreg.Desc
	Kind  memreg.Kind
	Label string
}

// RemoteRegions lists a peer's regions, in the order in which it registered them.
func (a *Agent) RemoteRegions(name string) (regions []RegionInfo, err error) {
	err = a.do("list regions", name, func() error {
		p, err := a.loadedPeer(name)
		if err != nil {
			return err
		}
		for _, r := range p.view.regions() {
			regions = append(regions, RegionInfo{r.Desc, r.Kind, r.Label})
		}
		return nil
	})
	return regions, err
}

// RemoteList is RemoteRegions as a list: the regions with that label, or all of
// them if it is empty. There must be some, and all of one kind.
func (a *Agent) RemoteList(name, label string) (list memreg.List, err error) {
	regions, err := a.RemoteRegions(name)
	if err != nil {
		return list, err
	}
	for _, r := range regions {
		if label != "" && r.Label != label {
			continue
		}
		if len(list.Descs) > 0 && r.Kind != list.Kind {
			return memreg.List{}, wrap("list regions", name, xfer.Errorf(xfer.ErrInvalid, "label %q matches both DRAM and VRAM", label))
		}
		list.Kind, list.Descs = r.Kind, append(list.Descs, r.Desc)
	}
	if len(list.Descs) == 0 {
		return list, wrap("list regions", name, xfer.Errorf(xfer.ErrNotRegistered, "none of its %d regions matches label %q", len(regions), label))
	}
	return list, nil
}
