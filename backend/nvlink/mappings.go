package nvlink

import "sync"

// mappings holds the allocations of other processes that this one has mapped.
// Regions within one allocation share a mapping, and so do agents.
var mappings mappingCache

type mappingKey struct {
	process    string
	device     int
	allocation string
}

type mapping struct {
	base, size uint64
	close      func()
}

type mappingCache struct {
	mu      sync.Mutex
	entries map[mappingKey]*sharedMapping
}

type sharedMapping struct {
	mapping
	users int
}

// get returns the mapping for key, calling open if there is none. An IPC handle
// is opened once only, under the lock. Other opens wait for a peer, so they run
// outside it, and the loser of a race is closed.
func (c *mappingCache) get(key mappingKey, exclusive bool, open func() (mapping, error)) (mapping, func(), error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries[key] == nil {
		if !exclusive {
			c.mu.Unlock()
		}
		m, err := open()
		if !exclusive {
			c.mu.Lock()
		}
		switch {
		case err != nil:
			return mapping{}, nil, err
		case c.entries[key] != nil:
			m.close()
		case c.entries == nil:
			c.entries = map[mappingKey]*sharedMapping{key: {mapping: m}}
		default:
			c.entries[key] = &sharedMapping{mapping: m}
		}
	}
	e := c.entries[key]
	e.users++
	return e.mapping, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if e.users--; e.users == 0 {
			delete(c.entries, key)
			e.close()
		}
	}, nil
}
