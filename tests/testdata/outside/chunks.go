package outside

import (
	"github.com/ferryxfer/ferry/backend"
)

const maxChunk = 256 << 10

// eachChunk calls move with up to maxChunk bytes at a time, until that fails or the job is aborted.
func eachChunk(job *backend.Job, move func([]backend.Segment) error) error {
	var chunk []backend.Segment
	room, left := uint64(maxChunk), job.Plan.Bytes
	for _, s := range job.Plan.Segments {
		for s.Len > 0 {
			n := min(s.Len, room)
			chunk = append(chunk, backend.Segment{Local: s.Local, Remote: s.Remote, Len: n, L: s.L, R: s.R})
			s.Local, s.Remote, s.Len, room, left = s.Local+n, s.Remote+n, s.Len-n, room-n, left-n
			if room > 0 && left > 0 {
				continue
			} else if err := job.Aborted(); err != nil {
				return err
			} else if err := move(chunk); err != nil {
				return err
			}
			chunk, room = chunk[:0], maxChunk
		}
	}
	return nil
}
