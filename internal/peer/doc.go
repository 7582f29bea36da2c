// Package peer is an agent's dealings with other agents: who they are, the
// control link to each, and the leases, fences and notifications that cross it.
//
// A Table holds the peers. A Peer is one run of another agent, and outlives its
// links. A Session is one link, and all that ends with it. A request holds a
// Ticket at its peer, by which it is stopped when the link breaks or the peer fences it.
//
// # A peer's states
//
//	           a request, a notification               a handshake,
//	           or the pause ends                       ours or theirs
//	idle ──────────────────────────────► dialing ───────────────────► connected
//	  ▲                                   │   ▲                           │ the link
//	  │ nothing needs a link        fails ▼   │                           ▼ goes down
//	  └───────────────────────────────── waiting ◄───────────────────── draining ──► gone
//
// A handshake that the peer starts leads to connected from idle and waiting too.
// One that ends while an old link is up or draining waits in Peer.next. A peer is
// gone once it has exited or closed, or the Table has forgotten it.
//
// Nothing that two agents must agree on depends on what they remember: each link
// starts with a proto.Hello both ways, and every message carries the sender's fence.
//
// # Locks
//
// In this order: Peer.loading, Peer.observing, a request's lock, Table.mu, Peer.mu, and
// then those of the fences, a View, the mail and the events. No mutex is held
// while waiting for the network, a timer or a transfer.
package peer
