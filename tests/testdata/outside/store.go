package outside

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

// Volume is the kind of the store's memory. A descriptor's Device names a file, and its Addr is an offset.
const Volume = memreg.FirstCustomKind

// Volumes stores bytes in the files of dir that have numbers for names.
func Volumes(dir string) backend.Driver {
	return backend.Driver{
		Name: "volumes", Serves: []backend.Pair{{Local: memreg.DRAM, Remote: Volume}},
		OpenStore: func(backend.Env) (backend.Store, error) { return &store{dir: dir}, nil },
	}
}

// store is its own only route.
type store struct {
	dir   string
	files backend.Cache[*os.File]
}

func (s *store) Register(r *backend.Region) error {
	f, err := os.OpenFile(filepath.Join(s.dir, strconv.Itoa(r.Device)), os.O_RDWR, 0)
	if err != nil {
		return xfer.Errorf(xfer.ErrInvalid, "%w", err)
	}
	return s.files.Put(r, f, func() { _ = f.Close() }, nil)
}

func (s *store) Routes() []backend.Offer                    { return []backend.Offer{{Route: s}} }
func (*store) Close()                                       {}
func (*store) Applies(*backend.Plan) bool                   { return true }
func (*store) Check(*backend.Plan) error                    { return nil }
func (*store) Prepare(context.Context, *backend.Plan) error { return nil }
func (*store) Cancel(*backend.Job)                          {}

func (*store) Describe(*backend.Plan) backend.Info {
	return backend.Info{Mechanism: "pread and pwrite", PerSegment: time.Microsecond, GBps: 1}
}

func (s *store) Start(job *backend.Job) {
	move := (*os.File).ReadAt
	if job.Plan.Op == xfer.Write {
		move = (*os.File).WriteAt
	}
	go func() {
		job.Finish(eachChunk(job, func(chunk []backend.Segment) error {
			for _, g := range chunk {
				if _, err := move(s.files.Value(job.Plan.Remote[g.R]), job.Plan.Local[g.L].Bytes(g.Local, g.Len), int64(g.Remote)); err != nil {
					return xfer.Errorf(xfer.ErrFault, "%w", err)
				}
			}
			return nil
		}))
	}()
}
