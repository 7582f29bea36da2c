package agent

import (
	"time"
)

// Tally counts an agent's requests to one peer over one backend, since it started.
type Tally struct {
	Peer    string // empty for peers that have gone, past the first xfer.MaxPeers
	Backend string // empty for requests that ended with none chosen
	// These cover requests that succeeded.
	Requests, Bytes, Fallbacks uint64
	Time                       time.Duration
	// Latency[i] counts those that took under LatencyBound(i), and no less than the bound before. The last has no bound.
	Latency [26]uint64
	// Errors counts the others, by xfer.KindOf.
	Errors map[string]uint64
}

// LatencyBound is about a microsecond, doubled i times.
func LatencyBound(i int) time.Duration { return 1024 << i }

// Stats returns the agent's tallies, ordered by peer.
func (a *Agent) Stats() (all []Tally) {
	for _, t := range a.peers.Stats.All() {
		all = append(all, Tally(t))
	}
	return all
}
