// Package sim runs the real peer, mail, lease, fence and request code of up to 20
// agents on a simulated network, in virtual time, and holds it to the contract.
//
// A seed fixes the agents, the network's delays, and every operation and fault
// with its time. To replay one, with its story:
//
//	go test ./tests/sim -first SEED -seeds 1 -v
//
// Goroutines that wake at the same virtual instant run in the order that the Go
// runtime picks, so a fault that depends on that order may need -count.
package sim
