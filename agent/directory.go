package agent

import (
	"context"

	"github.com/ferryxfer/ferry/internal/discovery"
	"github.com/ferryxfer/ferry/memreg"
)

// discoverable is the agent as package discovery sees it.
type discoverable struct{ *Agent }

func (a discoverable) Encode(scope *memreg.List) ([]byte, error) { return a.encodeMD(scope) }
func (a discoverable) Version() uint64                           { return a.memory.current() }
func (a discoverable) Changed() <-chan struct{}                  { return a.memory.changed }

func (a discoverable) Load(blob []byte, want string) (discovery.Run, error) {
	if _, err := a.loadMD(blob, want); err != nil {
		return nil, err
	}
	return a.peer(want)
}

func (p *peer) Answers(ctx context.Context) bool {
	s, err := p.connect(ctx)
	if err == nil {
		s.users.Leave()
	}
	return err == nil || ctx.Err() != nil
}

func (p *peer) Forget() { p.forget() }
