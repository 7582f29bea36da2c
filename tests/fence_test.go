package tests

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/testenv/cluster"
	"github.com/ferryxfer/ferry/xfer"
)

// patientTCP never times out, so a wait ends only for the reason that the test gives it.
var patientTCP = agent.Config{Backends: []string{"tcp"}, Timeout: time.Hour}

// The owner has not heard from the run that posts the write when it raises the fence.
func TestFenceCoversARunThatHasNotConnected(t *testing.T) {
	for name, earlierRun := range map[string]bool{"first run": false, "second run": true} {
		t.Run(name, func(t *testing.T) {
			x, owner := newProxiedNode(t, patientTCP)
			if earlierRun {
				old := cluster.NewNode(t, "initiator", cluster.Setup{Config: patientTCP, Child: true})
				cluster.Connect.On(owner, cluster.LoadMD.On(owner, cluster.GetMD.On(old, none{})))
				old.Kill()
				cluster.RequireTyped(t, cluster.WaitNotifs.Err(owner, 1), xfer.ErrPeerDown)
			}
			p := cluster.Join(t, tcpRoute, cluster.NewNode(t, "initiator", cluster.Setup{Config: patientTCP}), owner)
			local, remote := p.Buffers(4 * kib)
			x.hold(everything)
			req := p.Post(p.Create(xfer.Write, local, remote, cluster.Whole(local), xfer.WithNotif([]byte("never"))))
			cluster.Eventually(t, "the connection to stall", x.holding)
			cluster.Fence.On(owner, "initiator")
			remote.Refill()
			settle()
			x.hold(nil)

			cluster.RequireTyped(t, req.Wait(cluster.Deadline(t)), xfer.ErrFenced)
			settle()
			remote.RequireUntouched()
			p.Move(xfer.Write, local, remote, cluster.Whole(local))
			assert.Empty(t, cluster.GetNotifs.On(owner, none{}))
		})
	}
}

// In each case the writer posts before word of the fence can reach it.
func TestWritePostedAfterAFenceWorks(t *testing.T) {
	for _, state := range []string{"unknown", "disconnected", "stopped"} {
		t.Run(state, func(t *testing.T) {
			x, owner := newProxiedNode(t, patientTCP)
			writer := cluster.NewNode(t, "writer", cluster.Setup{Config: patientTCP, Child: true})
			local, remote := cluster.Registered(writer, cluster.AllocArgs{Size: 4 * kib}), cluster.Registered(owner, cluster.AllocArgs{Size: 4 * kib})
			cluster.LoadMD.On(writer, cluster.GetMD.On(owner, none{}))
			if state != "unknown" {
				moveFrom(xfer.Write, local, remote, cluster.Whole(local))
			}
			x.hold(everything)
			switch state {
			case "disconnected":
				x.reset(everything)
				for _, n := range []*cluster.Node{writer, owner} {
					cluster.RequireTyped(t, cluster.WaitNotifs.Err(n, 1), xfer.ErrPeerDown)
				}
			case "stopped":
				writer.Stop()
			}
			cluster.Fence.On(owner, "writer")
			writer.Resume()
			settle()

			req := cluster.Post.On(writer, cluster.PostArgs{Op: xfer.Write, Local: local.List, Remote: remote.List, Peer: "target"})
			x.hold(nil)
			cluster.Wait.On(writer, req)
			remote.RequireCopyOf(local.Seed)
		})
	}
}
