package peer

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"slices"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/link"
	"github.com/ferryxfer/ferry/internal/proto"
	"github.com/ferryxfer/ferry/internal/region"
	"github.com/ferryxfer/ferry/internal/registry"
	"github.com/ferryxfer/ferry/internal/route"
	"github.com/ferryxfer/ferry/xfer"
)

// maxRegionsInCall keeps a call well inside a frame.
const maxRegionsInCall = 8192

// Pick chooses a plan's route without blocking. It returns backend.ErrUnprepared if that takes Prepare.
func (s *Session) Pick(plan *backend.Plan, strict bool, choice *route.Choice) error {
	if s.leased.Check(plan.Remote) != nil {
		return backend.ErrUnprepared
	}
	return s.selector.Pick(plan, strict, choice)
}

// Prepare leases the plan's regions, and chooses and prepares its route.
func (s *Session) Prepare(ctx context.Context, plan *backend.Plan, strict bool, choice *route.Choice) error {
	err := s.leased.Fill(ctx, &control{session: s}, plan.Remote, 0, func(r *backend.Region, g backend.Grant) (bool, func(), error) {
		if !bytes.Equal(g.Data, describe(r)) {
			return false, nil, xfer.Errorf(xfer.ErrBadMetadata, "the peer does not know region %v as its metadata has it", r)
		}
		return true, nil, nil
	})
	if err == nil {
		err = s.selector.Prepare(ctx, plan, strict, choice)
	}
	if errors.Is(err, xfer.ErrNoRoute) || errors.Is(err, xfer.ErrSlowPath) {
		// A route can be the first to find that the peer has died. A call lets
		// the control link find out too, and so explain it.
		_, _ = demand(ctx, s, proto.Ping, new(proto.None))
	}
	if err != nil {
		return cmp.Or(s.Err(), err)
	}
	return nil
}

// Refresh asks the peer about regions again, and retires those that it has dropped. It fails as stale if there are any.
func (s *Session) Refresh(ctx context.Context, regions []*backend.Region) error {
	requests := make([]backend.GrantRequest, len(regions))
	for i, r := range regions {
		requests[i].Region = r
	}
	return (&control{session: s}).RequestGrants(ctx, requests, func(int, backend.Grant, error) {})
}

// describe is the answer to a lease that names no backend. Direct routes rely on
// it rather than on a blob that has come by way of others.
func describe(r *backend.Region) []byte {
	b := []byte{byte(r.Kind)}
	for _, v := range []uint64{r.Addr, r.Len, uint64(r.Device)} {
		b = binary.AppendUvarint(b, v)
	}
	return append(b, r.GPU...)
}

func (c *control) RequestGrants(ctx context.Context, requests []backend.GrantRequest, each func(int, backend.Grant, error)) error {
	s, p := c.session, c.session.peer
	var stale []*backend.Region
	var unmapped error
	for done := 0; done < len(requests); {
		batch := requests[done:min(len(requests), done+maxRegionsInCall)]
		request := &proto.LeaseRequest{Backend: c.backend, Gens: make([]uint64, len(batch)), Parts: make([]uint32, len(batch))}
		for i, r := range batch {
			if request.Parts[i] = r.Part; r.Region != nil {
				request.Gens[i] = r.Region.Gen
			}
		}
		leases, reply, err := call(ctx, s, proto.Lease, request)
		if err != nil {
			return err
		}
		err = eachGrant(leases.Grants, reply.Files, len(batch), func(i int, g backend.Grant, refusal error) {
			if r := batch[i].Region; errors.Is(refusal, xfer.ErrStale) && r != nil {
				stale = append(stale, r)
			} else if errors.Is(refusal, errUnmapped) && r != nil {
				unmapped = xfer.Errorf(xfer.ErrStale, "region %v is %w", r, refusal)
			} else {
				each(done+i, g, refusal)
			}
		})
		if link.CloseFiles(reply.Files...); err != nil {
			return s.broken(err)
		}
		done += len(leases.Grants)
	}
	if len(stale) == 0 {
		return unmapped
	}
	gens := make([]uint64, len(stale))
	for i, r := range stale {
		gens[i] = r.Gen
	}
	retired := p.View.retire(proto.Revocation{Gens: gens})
	p.table.background.Go(func() { p.View.release(retired) }) // our caller is still inside them
	return region.Stale(stale[0])
}

// errUnmapped is for a region that stays registered, and so must not be retired.
var errUnmapped = errors.New("not mapped at present")

// eachGrant pairs the grants of a reply with its files.
func eachGrant(grants []proto.Grant, files []*os.File, most int, each func(int, backend.Grant, error)) error {
	if len(grants) == 0 || len(grants) > most {
		return errors.New("the wrong number of grants")
	}
	for i, g := range grants {
		switch {
		case g.Stale && g.Refusal != "":
			each(i, backend.Grant{}, errUnmapped)
		case g.Stale:
			each(i, backend.Grant{}, xfer.ErrStale)
		case g.Refusal != "":
			each(i, backend.Grant{}, errors.New(g.Refusal))
		case !g.HasFile:
			each(i, backend.Grant{Data: g.Data}, nil)
		case len(files) == 0:
			return errors.New("a grant without its file")
		default:
			each(i, backend.Grant{Data: g.Data, File: files[0]}, nil)
			files = files[1:]
		}
	}
	return nil
}

func (s *Session) serveLease(request *proto.LeaseRequest, _ []*os.File) (reply *proto.LeaseReply, files []*os.File, _ error) {
	conn := s.conns[request.Backend]
	if len(request.Gens) != len(request.Parts) || conn == nil && request.Backend != "" {
		return nil, nil, errors.New("a malformed request, or one for a backend that is off")
	}
	reply = new(proto.LeaseReply)
	for i, size := 0, 0; i < len(request.Gens) && size < link.MaxBody/2 && len(files) < link.MaxFiles; i++ {
		var out proto.Grant
		grant := func(r *backend.Region) (direct bool) {
			if conn == nil {
				out.Data = describe(r)
				return false
			}
			g, err := conn.Grant(r, request.Parts[i])
			if g.File != nil && err == nil && !s.link.CarriesFiles() {
				err = errors.New("a file cannot cross between hosts")
			}
			if err != nil {
				link.CloseFiles(g.File)
				out.Refusal = proto.Reason(err)
				return false
			}
			if out.Data, out.HasFile = g.Data, g.File != nil; out.HasFile {
				files = append(files, g.File)
			}
			return g.Direct
		}
		if request.Gens[i] == 0 && conn != nil {
			grant(nil)
		} else if !s.lessee.Lease(request.Gens[i], grant) {
			out.Stale = true
			if _, err := s.peer.table.Registry.Lookup(nil, request.Gens[i:i+1]); err == nil {
				out.Refusal = errUnmapped.Error()
			}
		}
		reply.Grants, size = append(reply.Grants, out), size+16+len(out.Data)+len(out.Refusal)
	}
	return reply, files, nil
}

// revoke is the session's registry.RevokeFunc.
func (s *Session) revoke(r registry.Revocation) error {
	for batch := range slices.Chunk(r.Gens, maxRegionsInCall) {
		if _, err := demand(context.Background(), s, proto.Revoke, &proto.Revocation{Gens: batch, LiveAt: r.LiveAt, Renewed: r.Renewed}); err != nil {
			return err
		}
	}
	return nil
}

// guard implements backend.Guard.
type guard struct {
	session *Session
	entered []*region.Region
	regions []*backend.Region
}

func (c *control) NewGuard() backend.Guard { return &guard{session: c.session} }

func (g *guard) Enter(posted backend.Stamp, gens []uint64) (_ []*backend.Region, err error) {
	s := g.session
	if g.entered, err = s.peer.table.Registry.Lookup(g.entered[:0], gens); err != nil {
		return nil, err
	}
	s.copying.RLock()
	if int64(posted) < s.fencedAt.Load() {
		err = xfer.ErrFenced
	} else {
		err = region.EnterAll(g.entered)
	}
	if err != nil {
		s.copying.RUnlock()
		return nil, err
	}
	g.regions = g.regions[:0]
	for _, r := range g.entered {
		g.regions = append(g.regions, &r.Region)
	}
	return g.regions, nil
}

func (g *guard) Leave() {
	region.LeaveAll(g.entered)
	g.session.copying.RUnlock()
}
