package tests

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// Peers are cut off in the middle of chunks, and never time out. There are more of them than the hub has staging buffers.
func TestCutOffPeersDelayNoOther(t *testing.T) {
	const size, doomed = 2 * mib, 6
	hubConfig := patientTCP
	hubConfig.StagingBytes = 8 * mib
	for _, role := range []string{"hub initiates", "hub owns"} {
		for _, op := range cluster.BothOps {
			t.Run(fmt.Sprint(role, ",", op), func(t *testing.T) {
				front, hub := behindProxy(t, "hub", cluster.Setup{Config: hubConfig})
				// meet returns the two ends of a transfer with a new peer, and the proxy that it goes through.
				meet := func(name string) (p *cluster.Pair, local, remote *cluster.Buffer, x *proxy) {
					x, peer := behindProxy(t, name, cluster.Setup{Config: patientTCP})
					if role == "hub owns" {
						p, x = cluster.Join(t, tcpRoute, peer, hub), front
					} else {
						p = cluster.Join(t, tcpRoute, hub, peer)
					}
					local, remote = p.Buffers(size)
					return p, local, remote, x
				}

				var proxies []*proxy
				var posts []func()
				for i := range doomed {
					p, local, remote, x := meet(strconv.Itoa(i))
					p.Move(op, local, remote, cluster.Whole(local))
					req := p.Create(op, local, remote, cluster.Repeated(local, 1000))
					proxies, posts = append(proxies, x), append(posts, func() { p.Post(req) })
				}
				for i, x := range proxies {
					x.throttle(100 * time.Millisecond)
					posts[i]()
				}
				time.Sleep(brief / 2)
				for _, x := range proxies {
					x.hold(x.present())
					x.throttle(0)
					defer x.reset(everything)
					defer x.hold(nil)
				}
				settle()

				p, local, remote, _ := meet("healthy")
				req := p.Post(p.Create(op, local, remote, cluster.Whole(local)))
				require.NoError(t, cluster.Within(cluster.Patience/4, req.Wait))
				cluster.RequireMoved(op, local, remote, cluster.Whole(local))
			})
		}
	}
}

// requireEnds fails if f is still running after a long time.
func requireEnds(t *testing.T, what string, f func()) {
	t.Helper()
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	select {
	case <-done:
	case <-time.After(cluster.Patience / 2):
		t.Fatalf("%s has not ended", what)
	}
}

// The GPU is stuck, and more requests are ahead of this one than a stream is ever given.
func TestQueuedGPURequestCanEnd(t *testing.T) {
	needFake(t)
	for name, sentinel := range map[string]error{"deadline": xfer.ErrTimeout, "cancel": xfer.ErrCanceled} {
		t.Run(name, func(t *testing.T) {
			p := cluster.NewPair(t, gpuRoute, withTimeout(time.Hour))
			local, remote := p.Buffers(2 * mib)
			queued, far := p.Buffers(2 * mib)
			p.Move(xfer.Read, local, remote, cluster.Whole(local))
			p.Move(xfer.Read, queued, far, cluster.Whole(queued))
			cluster.Fake.Paused.Store(true)
			defer cluster.Fake.Paused.Store(false)
			var ahead []*agent.Request
			for range 256 {
				ahead = append(ahead, p.Post(p.Create(xfer.Read, local, remote, cluster.Whole(local))))
			}

			req := p.Create(xfer.Read, queued, far, cluster.Whole(queued))
			if name == "deadline" {
				p.Post(req, xfer.WithTimeout(50*time.Millisecond))
			} else {
				p.Post(req)
				requireEnds(t, "the cancel", func() { assert.NoError(t, p.CancelXferReq(req)) })
			}
			cluster.RequireTyped(t, cluster.Within(cluster.Patience/2, req.Wait), sentinel)

			cluster.Fake.Paused.Store(false)
			for _, req := range ahead {
				require.NoError(t, req.Wait(cluster.Deadline(t)))
			}
			local.RequireCopyOf(remote.Seed)
			settle()
			queued.RequireUntouched()
		})
	}
}

func TestCancellingManyQueuedRequests(t *testing.T) {
	eachRoute(t, []cluster.Route{hostRoute, gpuRoute, ucxRoute, tcpRoute}, func(t *testing.T, r cluster.Route) {
		p := cluster.NewPair(t, r, withTimeout(time.Hour))
		local, remote := p.Buffers(16 * mib)
		p.Move(xfer.Read, local, remote, cluster.Whole(local))
		requests := make([]*agent.Request, scaled(20_000))
		for i := range requests {
			requests[i] = p.Create(xfer.Read, local, remote, cluster.Repeated(local, 4))
		}
		for _, req := range requests {
			p.Post(req)
		}
		requireEnds(t, "cancelling", func() {
			for _, req := range slices.Backward(requests) {
				assert.NoError(t, p.CancelXferReq(req))
			}
		})
		local.Refill()
		cancelled := 0
		for _, req := range requests {
			if state, err := p.GetXferStatus(req); state != xfer.Done {
				cluster.RequireTyped(t, err, xfer.ErrCanceled)
				cancelled++
			}
		}
		assert.Positive(t, cancelled)
		settle()
		local.RequireUntouched()
		p.Move(xfer.Read, local, remote, cluster.Whole(local))
	})
}
