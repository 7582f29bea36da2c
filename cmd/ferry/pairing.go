package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/bench"
)

// pairing finds the target: on another machine, in a child process, or in this one.
type pairing struct {
	config  agent.Config
	serve   bool
	connect string
}

const loopback = "127.0.0.1:0"

func (p *pairing) addFlags(cmd *cobra.Command) {
	f := cmd.Flags()
	f.StringSliceVar(&p.config.Backends, "backend", nil, "use only these of nvlink, shm, ucx and tcp")
	f.BoolVar(&p.config.Plaintext, "plaintext", false, "do not encrypt TCP data lanes; give it on both machines")
	f.BoolVar(&p.serve, "serve", false, "be the target of one run from another machine, and print the ticket for it")
	f.StringVar(&p.connect, "connect", "", "the `ticket` that --serve printed")
	f.StringVar(&p.config.Listen, "listen", "", "the `host:port` for --serve (default: a free port on every interface)")
	complete(cmd, "backend", "nvlink", "shm", "ucx", "tcp")
	cmd.MarkFlagsMutuallyExclusive("serve", "connect")
}

// initiatorConfig listens on loopback only, since nobody dials the initiator.
func (p *pairing) initiatorConfig() agent.Config {
	config := p.config
	config.Listen = loopback
	return config
}

func newTarget(config agent.Config) (*agent.Agent, []byte, error) {
	a, err := agent.New("target", config)
	if err != nil {
		return nil, nil, err
	}
	ticket, err := a.GetLocalMD()
	return a, ticket, err
}

func (p *pairing) serveTarget(cmd *cobra.Command) error {
	a, ticket, err := newTarget(p.config)
	if err != nil {
		return err
	}
	if _, err := fmt.Fprintln(cmd.OutOrStdout(), base64.RawURLEncoding.EncodeToString(ticket)); err != nil {
		return errors.Join(err, a.Close())
	}
	return bench.Serve(cmd.Context(), a)
}

func parseTicket(text string) ([]byte, error) {
	ticket, err := base64.RawURLEncoding.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		return nil, fmt.Errorf("the ticket is not the line that --serve printed: %w", err)
	}
	return ticket, nil
}

// withTarget calls f with a target or, under --serve, is one.
func (p *pairing) withTarget(cmd *cobra.Command, inProcess bool, f func(*bench.Target) error) error {
	if p.serve {
		return p.serveTarget(cmd)
	}
	run := func(ticket []byte) error { return bench.With(cmd.Context(), p.initiatorConfig(), ticket, f) }
	if p.connect != "" {
		ticket, err := parseTicket(p.connect)
		if err != nil {
			return err
		}
		return run(ticket)
	}
	// Both ends are here, so keep UCX off the real network unless told otherwise.
	if err := os.Setenv("UCX_NET_DEVICES", cmp.Or(os.Getenv("UCX_NET_DEVICES"), "lo")); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(cmd.Context())
	defer stop()
	start := p.startChild
	if inProcess {
		start = p.startGoroutine
	}
	ticket, wait, err := start(ctx, cmd)
	if wait == nil {
		return err
	}
	if err == nil {
		err = run(ticket)
	}
	if err != nil {
		stop()
	}
	return cmp.Or(err, wait())
}

func (p *pairing) startGoroutine(ctx context.Context, _ *cobra.Command) (ticket []byte, wait func() error, err error) {
	a, ticket, err := newTarget(p.initiatorConfig())
	if err != nil {
		return nil, nil, err
	}
	done := make(chan error, 1)
	go func() { done <- bench.Serve(ctx, a) }()
	return ticket, func() error { return <-done }, nil
}

func (p *pairing) startChild(ctx context.Context, cmd *cobra.Command) (ticket []byte, wait func() error, err error) {
	child := exec.CommandContext(ctx, "/proc/self/exe", cmd.Name(), "--serve", "--listen", loopback,
		"--backend", strings.Join(p.config.Backends, ","), fmt.Sprint("--plaintext=", p.config.Plaintext))
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	var stderr strings.Builder
	child.Stderr = &stderr
	out, err := child.StdoutPipe()
	if err == nil {
		err = child.Start()
	}
	if err != nil {
		return nil, nil, err
	}
	wait = func() error {
		if err := child.Wait(); err != nil {
			return errors.New(cmp.Or(strings.TrimSpace(stderr.String()), "the target: "+err.Error()))
		}
		return nil
	}
	line, err := bufio.NewReader(out).ReadString('\n')
	if err != nil {
		return nil, nil, cmp.Or(wait(), err)
	}
	ticket, err = parseTicket(line)
	return ticket, wait, err
}
