//go:build !race

package tests

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// The race detector allocates, so this is not built with it.
func TestRepostAllocatesNothing(t *testing.T) {
	// crypto/tls allocates for each record that it reads.
	eachRoute(t, slices.DeleteFunc(faultRoutes(), func(r route) bool { return r == route{backend: "tcp"} }), func(t *testing.T, r route) {
		if fake != nil && (r.local == vram || r.remote == vram) {
			t.Skip("it needs a real GPU: the fake driver allocates")
		}
		p, ctx := newPair(t, r), deadline(t)
		local, remote := p.buffers(8 * mib)
		for _, spans := range [][]span{{{0, 0, 4096}}, whole(local), scattered(1, 8*mib, 4*kib, 1024, fixed(4*kib))} {
			for _, op := range bothOps {
				req := p.create(op, local, remote, spans)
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
