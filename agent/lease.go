package agent

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Before its first request to a region, an initiator leases it from the owner.
// That proves the region current before a byte moves, and tells the owner whom
// to call when it deregisters. Leases end with the link.

// maxAsks keeps a call well inside a frame.
const maxAsks = 8192

// grant is a backend.Grant on the wire.
type grant struct {
	_msgpack struct{} `msgpack:",as_array"` //nolint:unused // read by the codec
	Stale    bool
	Refusal  string
	Data     []byte
	HasFile  bool
}

// describe is the answer to a plain lease. Direct routes rely on it rather than
// on a blob that has come by way of others.
func describe(r *memreg.Region) []byte {
	b := []byte{byte(r.Kind)}
	for _, v := range []uint64{r.Addr, r.Len, uint64(r.Device)} {
		b = binary.AppendUvarint(b, v)
	}
	return append(b, r.GPU...)
}

// leased reports whether all of the plan's remote regions are leased.
func (s *session) leased(plan *xfer.Plan) bool { return backend.CheckKept(plan, s) == nil }

// prepare leases the plan's regions, and chooses and prepares its route.
func (s *session) prepare(ctx context.Context, plan *xfer.Plan, strict bool, choice *backend.Choice) error {
	if err := s.info.AskAndKeep(ctx, "", plan, s, 0,
		func(r *memreg.Region, g backend.Grant) (any, func(), error) {
			if !bytes.Equal(g.Data, describe(r)) {
				return nil, nil, xfer.Errorf(xfer.ErrBadMetadata, "the peer does not know region %v as its metadata has it", r)
			}
			return true, nil, nil
		}); err != nil {
		return cmp.Or(s.down(), err)
	}
	if err := s.selector.Prepare(ctx, plan, strict, choice); err != nil {
		if errors.Is(err, xfer.ErrNoRoute) || errors.Is(err, xfer.ErrSlowPath) {
			// A route can be the first to find that the peer has died. A call lets
			// the control link find out too, and so explain it.
			_, _ = s.call(ctx, callPing, &call{})
		}
		return cmp.Or(s.down(), err)
	}
	return nil
}

// Ask implements backend.Control. With no backend named, it only leases.
func (s *session) Ask(ctx context.Context, name string, asks []backend.Ask, each func(int, backend.Grant, error)) error {
	for done := 0; done < len(asks); {
		batch := asks[done:min(len(asks), done+maxAsks)]
		c := &call{Backend: name}
		c.Epoch, _ = s.peer.epochs()
		for _, ask := range batch {
			c.Gens, c.Parts = append(c.Gens, ask.Region.Gen), append(c.Parts, ask.Part)
		}
		ans, err := s.call(ctx, callAsk, c)
		if err != nil {
			return err
		}
		if ans.Fence > c.Epoch {
			// If our caller predates the fence, this ends its context.
			link.CloseFiles(ans.files...)
			s.peer.fenced(ans.Fence)
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			continue
		}
		if err := s.deliver(ans, batch, func(i int, g backend.Grant, err error) { each(done+i, g, err) }); err != nil {
			return err
		}
		done += len(ans.Grants)
	}
	return nil
}

func (s *session) deliver(ans *answer, asks []backend.Ask, each func(int, backend.Grant, error)) error {
	defer link.CloseFiles(ans.files...)
	if len(ans.Grants) == 0 || len(ans.Grants) > len(asks) {
		return s.broken(errors.New("the wrong number of grants"))
	}
	files := ans.files
	for i, g := range ans.Grants {
		granted := backend.Grant{Data: g.Data}
		switch {
		case g.Stale:
			view := &s.peer.view
			retired := view.retire([]uint64{asks[i].Region.Gen})
			s.peer.agent.background.Go(func() { view.release(retired) }) // our caller is still inside it
			return xfer.StaleRegion(asks[i].Region)
		case g.Refusal != "":
			each(i, granted, errors.New(g.Refusal))
			continue
		case g.HasFile && len(files) == 0:
			return s.broken(errors.New("a grant without its file"))
		case g.HasFile:
			granted.File, files = files[0], files[1:]
		}
		each(i, granted, nil)
	}
	return nil
}

// serveAsk answers as many asks as fit in a frame.
func (s *session) serveAsk(c *call) (*answer, error) {
	conn := s.conns[c.Backend]
	if len(c.Gens) != len(c.Parts) || conn == nil && c.Backend != "" {
		return nil, errors.New("a malformed ask, or one for a backend that is off")
	}
	ans, size := new(answer), 0
	for i := 0; i < len(c.Gens) && size < link.MaxBody/2 && len(ans.files) < link.MaxFiles; i++ {
		g, stale, err := s.grant(conn, c.Gens[i], c.Parts[i])
		out := grant{Stale: stale, Data: g.Data, HasFile: g.File != nil}
		if err != nil {
			out.Refusal = err.Error()
		} else if out.HasFile {
			ans.files = append(ans.files, g.File)
		}
		ans.Grants, size = append(ans.Grants, out), size+16+len(out.Data)+len(out.Refusal)
	}
	// Either a fence sees these leases and waits for the peer, or we see the fence.
	if s.info.Admit(c.Epoch, func() error { return nil }) != nil {
		link.CloseFiles(ans.files...)
		ans = new(answer)
		_, ans.Fence = s.peer.epochs()
	}
	return ans, nil
}

func (s *session) grant(conn backend.Conn, gen uint64, part uint32) (g backend.Grant, stale bool, err error) {
	found, _ := s.Own([]uint64{gen}, nil)
	if len(found) == 0 || !found[0].Gate.Enter() {
		return g, true, nil
	}
	defer found[0].Gate.Leave()
	if conn != nil {
		g, err = conn.Grant(found[0], part)
	} else {
		g.Data = describe(found[0])
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.leases[gen] {
		if s.leases[gen] = g.Direct && err == nil; s.leases[gen] {
			s.direct++
		}
	}
	return g, false, err
}

// Own implements backend.Control.
func (s *session) Own(gens []uint64, regions []*memreg.Region) ([]*memreg.Region, error) {
	return s.peer.agent.memory.lookup(gens, regions)
}

func (s *session) leasesAny(gens []uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.leases) > 0 && slices.ContainsFunc(gens, func(gen uint64) bool {
		_, leased := s.leases[gen]
		return leased
	})
}

// endLeases returns those of gens that the peer has leased, and how many it can touch unaided.
func (s *session) endLeases(gens []uint64) (leased []uint64, direct int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.leases) == 0 {
		return nil, 0
	}
	for _, gen := range gens {
		if isDirect, ok := s.leases[gen]; ok {
			delete(s.leases, gen)
			if leased = append(leased, gen); isDirect {
				direct++
			}
		}
	}
	return leased, direct
}

// revoke returns nil once the peer has let go of what endLeases returned. It
// fails only if the link goes down.
func (s *session) revoke(gens []uint64, direct int) error {
	for batch := range slices.Chunk(gens, maxAsks) {
		if err := s.demand(callRevoke, &call{Gens: batch}); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.direct -= direct
	return nil
}

func (s *session) holdsDirect() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.direct > 0
}
