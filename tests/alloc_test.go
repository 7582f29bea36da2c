//go:build !race

package tests

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/testenv/cluster"
)

// The race detector allocates, so this is not built with it.
func TestRepostAllocatesNothing(t *testing.T) {
	// crypto/tls allocates for each record that it reads.
	eachRoute(t, slices.DeleteFunc(faultRoutes(), func(r cluster.Route) bool { return r == cluster.Route{Backend: "tcp"} }), func(t *testing.T, r cluster.Route) {
		if cluster.Fake != nil && (r.Local == vram || r.Remote == vram) {
			t.Skip("it needs a real GPU: the fake driver allocates")
		}
		p, ctx := cluster.NewPair(t, r), cluster.Deadline(t)
		local, remote := p.Buffers(8 * mib)
		for _, spans := range [][]cluster.Span{{{0, 0, 4096}}, cluster.Whole(local), cluster.Scattered(1, 8*mib, 4*kib, 1024, cluster.Fixed(4*kib))} {
			for _, op := range cluster.BothOps {
				req := p.Create(op, local, remote, spans)
				if strings.HasPrefix(req.Path().Mechanism, "packed blocks") {
					continue // their lists go over TLS
				}
				repost := func() { check(cmp.Or(p.PostXferReq(req), req.Wait(ctx))) }
				for range 20 {
					repost()
				}
				assert.Zero(t, testing.AllocsPerRun(100, repost), "%v of %d blocks", op, len(spans))
			}
		}
	})
}
