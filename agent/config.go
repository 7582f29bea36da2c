package agent

import (
	"cmp"
	"log/slog"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/ferryxfer/ferry/backend"
	"github.com/ferryxfer/ferry/internal/peer"
	"github.com/ferryxfer/ferry/internal/staging"
	"github.com/ferryxfer/ferry/metadata"
	"github.com/ferryxfer/ferry/xfer"
)

// Config holds an agent's settings. A field left at zero takes its value from
// the environment variable named beside it, and otherwise its default.
type Config struct {
	// Listen is the "host:port" for peers on other hosts. The default is a free
	// port on every interface. FERRY_LISTEN
	Listen string
	// Advertise is what peers dial, as "host" or "host:port", if that differs
	// from Listen. FERRY_ADVERTISE, separated by commas
	Advertise []string
	// Backends limits the agent to some of "nvlink", "shm", "ucx", "tcp" and the Drivers. The
	// default is every one that can run here. FERRY_BACKENDS, separated by commas
	Backends []string
	// Drivers are backends from outside ferry. They are tried in order, before the built-in ones.
	Drivers []backend.Driver `json:"-"`
	// Plaintext turns encryption off for TCP data lanes to peers that also set
	// it. They are still authenticated when they connect. FERRY_PLAINTEXT
	Plaintext bool
	// Strict fails a request that would otherwise fall back to a slower route. FERRY_STRICT
	Strict bool
	// Timeout is how long a peer may be silent, a connection take, or a transfer
	// make no progress. The default is 10 s. FERRY_TIMEOUT, such as 30s
	Timeout time.Duration
	// StagingBytes bounds the memory through which transfers are relayed. The
	// default is 256 MiB. FERRY_STAGING, such as 1GiB
	StagingBytes uint64
	// SocketDir is a directory for the agent's Unix socket. Containers on one
	// host that have separate network namespaces find each other by sharing
	// it. The default is an abstract socket. FERRY_SOCKET_DIR
	SocketDir string
	// MetadataListen is a "host:port" at which holders of the secret can fetch this
	// agent's metadata and send their own. An empty host is that of Listen. It is
	// off by default. FERRY_METADATA_LISTEN
	MetadataListen string
	// Secret is shared by agents that exchange metadata directly: at least 16
	// random characters. FERRY_SECRET
	Secret string
	// SecretFile is read if there is no Secret. The default is ferry/secret in the
	// user's configuration folder, made on first use. FERRY_SECRET_FILE
	SecretFile string
	// Directory, such as package etcd's, is where metadata is published and fetched by name.
	Directory metadata.Directory `json:"-"`
	// Logger gets fallbacks and lost notifications. The default is slog.Default().
	Logger *slog.Logger `json:"-"`
}

// fromEnv fills *field, if it is zero, from a variable that is set.
func fromEnv[T any](name string, zero bool, field *T, parse func(string) (T, error)) (err error) {
	if text := strings.TrimSpace(os.Getenv(name)); zero && text != "" {
		if *field, err = parse(text); err != nil {
			return xfer.Errorf(xfer.ErrInvalid, "%s: %w", name, err)
		}
	}
	return nil
}

func parseText(s string) (string, error) { return s, nil }

func parseList(s string) ([]string, error) {
	return strings.Fields(strings.ReplaceAll(s, ",", " ")), nil
}

func parseSize(s string) (uint64, error) {
	n, err := units.RAMInBytes(s)
	return uint64(n), err
}

// complete applies the environment and the defaults, and checks the result.
func (c Config) complete() (Config, error) {
	if err := cmp.Or(
		fromEnv("FERRY_LISTEN", c.Listen == "", &c.Listen, parseText),
		fromEnv("FERRY_ADVERTISE", len(c.Advertise) == 0, &c.Advertise, parseList),
		fromEnv("FERRY_BACKENDS", len(c.Backends) == 0, &c.Backends, parseList),
		fromEnv("FERRY_PLAINTEXT", !c.Plaintext, &c.Plaintext, strconv.ParseBool),
		fromEnv("FERRY_STRICT", !c.Strict, &c.Strict, strconv.ParseBool),
		fromEnv("FERRY_TIMEOUT", c.Timeout == 0, &c.Timeout, time.ParseDuration),
		fromEnv("FERRY_STAGING", c.StagingBytes == 0, &c.StagingBytes, parseSize),
		fromEnv("FERRY_SOCKET_DIR", c.SocketDir == "", &c.SocketDir, parseText),
		fromEnv("FERRY_METADATA_LISTEN", c.MetadataListen == "", &c.MetadataListen, parseText),
		fromEnv("FERRY_SECRET", c.Secret == "" && c.SecretFile == "", &c.Secret, parseText),
		fromEnv("FERRY_SECRET_FILE", c.SecretFile == "", &c.SecretFile, parseText),
	); err != nil {
		return c, err
	}
	c.Listen = cmp.Or(c.Listen, ":0")
	c.Timeout = cmp.Or(c.Timeout, 10*time.Second)
	c.StagingBytes = cmp.Or(c.StagingBytes, 256<<20)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.Backends = slices.Clone(c.Backends)
	for i, name := range c.Backends {
		c.Backends[i] = strings.ToLower(strings.TrimSpace(name))
	}
	if host, port, err := net.SplitHostPort(c.MetadataListen); err == nil && host == "" {
		host, _, _ = net.SplitHostPort(c.Listen) // a bad one is reported where it is used
		c.MetadataListen = net.JoinHostPort(host, port)
	}
	switch {
	case c.Timeout < peer.MinTimeout:
		return c, xfer.Errorf(xfer.ErrInvalid, "a timeout of %v; the least is %v", c.Timeout, peer.MinTimeout)
	case c.StagingBytes < staging.MinLimit:
		return c, xfer.Errorf(xfer.ErrInvalid, "%d bytes of staging memory; the least is %d", c.StagingBytes, staging.MinLimit)
	}
	return c, nil
}
