package cluster

import (
	"encoding/json"
	"log/slog"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/agent"
)

// Config is an agent.Config that can travel to a child, less the fields that JSON leaves out.
type Config agent.Config

// GobEncode implements gob.GobEncoder.
func (c Config) GobEncode() ([]byte, error) { return json.Marshal(c) }

// GobDecode implements gob.GobDecoder.
func (c *Config) GobDecode(data []byte) error { return json.Unmarshal(data, c) }

type startArgs struct {
	Name   string
	Config Config
}

var start = Command("start", func(h *Host, a startArgs) (err error) {
	config := agent.Config(a.Config)
	if h.config != nil {
		config = h.config()
	}
	handlers := []slog.Handler{slog.NewTextHandler(&h.log, nil)}
	if config.Logger != nil {
		handlers = append(handlers, config.Logger.Handler())
	}
	config.Logger = slog.New(slog.NewMultiHandler(handlers...))
	h.Agent, err = agent.New(a.Name, config)
	return err
})

// Start gives the node an agent, or a new one after the last has closed.
func (n *Node) Start(config agent.Config) {
	n.T.Helper()
	require.NoError(n.T, n.TryStart(config), "starting %s", n.Name)
}

// TryStart is Start for an agent that may fail to start.
func (n *Node) TryStart(config agent.Config) error {
	return start.Err(n, startArgs{n.Name, Config(config)})
}
