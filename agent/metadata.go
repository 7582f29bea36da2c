package agent

import (
	"bytes"
	"slices"

	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/internal/plan"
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

// Addrs lists the TCP addresses that the agent's metadata would have now.
func (a *Agent) Addrs() []string {
	addrs, _ := a.addrs()
	return slices.Clone(addrs)
}

// addrs also returns the version of the full metadata, which a change of address raises.
func (a *Agent) addrs() (addrs []string, seq uint64) {
	a.addressing.Lock()
	defer a.addressing.Unlock()
	addrs, changed := a.endpoint.Addrs()
	if changed {
		a.regions.Touch()
	}
	return addrs[:min(len(addrs), metadata.MaxAddrs)], a.regions.Seq()
}

func (a *Agent) encodeMD(scope *memreg.List) ([]byte, error) {
	addrs, seq := a.addrs()
	if latest := a.latestMD.Load(); scope == nil && latest != nil && latest.seq == seq {
		return bytes.Clone(latest.blob), nil
	}
	md := &metadata.Metadata{Card: a.card, Token: a.endpoint.ID.Token, Socket: a.endpoint.Socket, Addrs: addrs}
	if err := a.regions.Describe(md, scope); err != nil {
		return nil, err
	}
	blob := metadata.Encode(md)
	if len(blob) > metadata.MaxSize {
		return nil, xfer.Errorf(xfer.ErrLimit, "%d bytes of metadata; the most is %d: use shorter labels, or partial metadata",
			len(blob), metadata.MaxSize)
	} else if scope == nil {
		a.latestMD.Store(&encodedMD{seq, bytes.Clone(blob)})
	}
	return blob, nil
}

// encodedMD spares callers that ask for the metadata with every message its encoding.
type encodedMD struct {
	seq  uint64
	blob []byte
}

// LoadRemoteMD makes a peer's regions usable, and returns its name. It does not connect.
//
// Newer metadata from the same agent updates its regions and addresses without disturbing
// transfers. Metadata from a restarted agent replaces it, and requests that were
// made for the old one fail as stale.
func (a *Agent) LoadRemoteMD(blob []byte) (name string, err error) {
	err = a.do("load metadata", "", func() error {
		p, err := a.loadMD(blob, "")
		if err == nil {
			name = p.Card.Name
		}
		return err
	})
	return name, err
}

// loadMD insists on the agent named want, unless that is empty.
func (a *Agent) loadMD(blob []byte, want string) (*peer.Peer, error) {
	md, err := metadata.Decode(blob)
	if err != nil {
		return nil, err
	} else if want != "" && md.Card.Name != want {
		return nil, xfer.Errorf(xfer.ErrUnknownPeer, "the metadata there is that of %q", md.Card.Name)
	}
	return a.peers.Load(md)
}

// InvalidateRemoteMD forgets a peer's regions and unmaps them. Its requests in
// progress, and any that are posted later, fail as stale.
func (a *Agent) InvalidateRemoteMD(name string) error {
	return a.do("invalidate metadata", name, func() error {
		if name == a.card.Name {
			return xfer.Errorf(xfer.ErrInvalid, "an agent cannot forget itself")
		}
		a.directory.Unfollow(name)
		p, err := a.peers.Find(name)
		if err == nil {
			p.Invalidate()
		}
		return err
	})
}

// CheckRemoteMD returns nil if the peer's metadata is loaded and covers list, which may
// be empty, and the peer is not known to have exited or restarted.
func (a *Agent) CheckRemoteMD(name string, list memreg.List) error {
	return a.do("check metadata", name, func() error {
		p, err := a.peers.FindLoaded(name)
		if err == nil {
			err = p.Err()
		}
		if err != nil {
			return err
		}
		p.View.Live.RLock()
		defer p.View.Live.RUnlock()
		return plan.CheckList(list, &p.View.Live.Table)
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
		p, err := a.peers.FindLoaded(name)
		if err != nil {
			return err
		}
		for _, r := range p.View.Regions() {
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
			return memreg.List{}, wrap("list regions", name, xfer.Errorf(xfer.ErrInvalid, "label %q matches more than one kind of memory", label))
		}
		list.Kind, list.Descs = r.Kind, append(list.Descs, r.Desc)
	}
	if len(list.Descs) == 0 {
		return list, wrap("list regions", name, xfer.Errorf(xfer.ErrNotRegistered, "none of its %d regions matches label %q", len(regions), label))
	}
	return list, nil
}
