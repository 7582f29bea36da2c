package sched

import "github.com/ferryxfer/ferry/backend"

// Cursor is the part of a plan that has yet to be handed out.
type Cursor struct {
	Rest []backend.Segment
	Skip uint64 // bytes of Rest[0] already handed out
	Left uint64 // bytes in all
}

// Next fills dst, up to its capacity, with at most limit bytes of segments,
// cutting the last one if it must. It returns them and their size.
func (c *Cursor) Next(dst []backend.Segment, limit uint64) (chunk []backend.Segment, size uint64) {
	dst = dst[:cap(dst)]
	rest, skip, count := c.Rest, c.Skip, 0
	for ; len(rest) > 0 && count < len(dst) && size < limit; count++ {
		s, d := &rest[0], &dst[count]
		n := min(s.Len-skip, limit-size)
		d.Local, d.Remote, d.Len, d.L, d.R = s.Local+skip, s.Remote+skip, n, s.L, s.R
		size += n
		if skip += n; skip == s.Len {
			rest, skip = rest[1:], 0
		}
	}
	c.Rest, c.Skip, c.Left = rest, skip, c.Left-size
	return dst[:count], size
}
