// Package ucp is ferry's binding to UCX's protocol layer, which it loads at run time.
//
// A Context may be used from any goroutine. A Worker, with its endpoint and keys,
// needs a lock of the caller's, except where a method says otherwise.
package ucp

import (
	"encoding/binary"
	"errors"
	"math/bits"
	"regexp"
	"slices"
	"strings"
)

// Mem is a registration.
type Mem uintptr

// Key is a peer's key for a registration, unpacked.
type Key uintptr

// Op is one put or get.
type Op struct {
	Local, Remote, Len uint64
	Mem                Mem
	Key                Key
}

// Batches is the number of batches that a worker can have in flight.
const Batches = 16

// CheckKey fails unless packed has the form of a remote key: a 64-bit map of
// memory domains, a memory type, and for each domain a length and its key. UCX
// trusts those lengths. It returns the number of domains that can reach the memory.
func CheckKey(packed []byte) (domains int, err error) {
	const header, memoryTypes, trailer = 9, 16, 256
	if len(packed) < header || packed[header-1] >= memoryTypes {
		return 0, errMalformedKey
	}
	domains, rest := bits.OnesCount64(binary.LittleEndian.Uint64(packed)), packed[header:]
	for range domains {
		if len(rest) == 0 || int(rest[0]) >= len(rest) {
			return 0, errMalformedKey
		}
		rest = rest[1+int(rest[0]):]
	}
	if len(rest) > trailer {
		return 0, errMalformedKey
	}
	return domains, nil
}

var errMalformedKey = errors.New("a malformed UCX key")

var lanePattern = regexp.MustCompile(`(?m)lane\[\d+\]: +\d+:(\w+)/(\S+)\.\d+ (.*)$`)

// transports picks "rc_mlx5/mlx5_0:1" and its like from an endpoint's description,
// leaving out lanes that only set the others up or keep them alive.
func transports(description string) (names []string) {
	for _, m := range lanePattern.FindAllStringSubmatch(description, -1) {
		carriesData := slices.ContainsFunc(strings.Fields(m[3]), func(use string) bool {
			return use == "am" || strings.HasPrefix(use, "rma")
		})
		if name := m[1] + "/" + m[2]; carriesData && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}
