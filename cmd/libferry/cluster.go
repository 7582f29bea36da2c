package main

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/internal/nofork"
	"github.com/ferryxfer/ferry/metadata/etcd"
	"github.com/ferryxfer/ferry/metrics"
	"github.com/ferryxfer/ferry/xfer"
)

// start makes the agent, with the directory and the metrics that the environment asks for.
func (a *instance) start(name string, config agent.Config) (err error) {
	if err := serveMetrics(os.Getenv("FERRY_METRICS")); err != nil {
		return xfer.Errorf(xfer.ErrInvalid, "FERRY_METRICS: %w", err)
	}
	if a.directory, err = etcd.FromEnv(); err != nil {
		return err
	} else if a.directory != nil {
		config.Directory = a.directory
	}
	if a.Agent, err = agent.New(name, config); err != nil {
		a.stop()
	} else if c := metrics.NewCollector(a.Agent); registry.Register(c) == nil { // unless a namesake has
		a.collector = c
	}
	return err
}

// stop undoes start, once the agent has closed.
func (a *instance) stop() {
	if a.collector != nil {
		registry.Unregister(a.collector)
	}
	if a.directory != nil {
		_ = a.directory.Close() // it has nothing left to send
	}
}

var (
	registry = prometheus.NewRegistry()
	serving  sync.Mutex
	served   bool
)

// sharers is how many processes with one environment, such as a server's ranks, can each find a port.
const sharers = 64

func serveMetrics(addr string) error {
	serving.Lock()
	defer serving.Unlock()
	if addr == "" || served {
		return nil
	}
	at, err := net.ResolveTCPAddr("tcp", addr)
	if err != nil {
		return err
	}
	l, err := nofork.Listen("tcp", at.String())
	for last := at.Port + sharers - 1; errors.Is(err, syscall.EADDRINUSE) && at.Port < last; {
		at.Port++
		l, err = nofork.Listen("tcp", at.String())
	}
	if served = err == nil; served {
		slog.Info("ferry: serving metrics", "address", l.Addr())
		server := &http.Server{Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), ReadTimeout: 10 * time.Second}
		go func() { slog.Warn("ferry: the metrics server has stopped", "error", server.Serve(l)) }()
	}
	return err
}

//export ferry_send_metadata
func ferry_send_metadata(h C.ferry_handle, addr *C.text) C.int {
	at := goString(addr)
	return await(h, func(ctx context.Context, a *instance) error { return a.SendLocalMD(ctx, at) })
}

//export ferry_send_partial_metadata
func ferry_send_partial_metadata(h C.ferry_handle, kind C.int, descs *C.const_desc, n C.size_t, addr, label *C.text) C.int {
	ranges, at, part := copyList(kind, descs, n), goString(addr), goString(label)
	return await(h, func(ctx context.Context, a *instance) error { return a.SendLocalPartialMD(ctx, ranges, at, part) })
}

//export ferry_fetch_metadata
func ferry_fetch_metadata(h C.ferry_handle, peer, addr, label *C.text) C.int {
	name, at, part := goString(peer), goString(addr), goString(label)
	return await(h, func(ctx context.Context, a *instance) error { return a.FetchRemoteMD(ctx, name, at, part) })
}

//export ferry_withdraw_metadata
func ferry_withdraw_metadata(h C.ferry_handle, addr *C.text) C.int {
	at := goString(addr)
	return await(h, func(ctx context.Context, a *instance) error { return a.InvalidateLocalMD(ctx, at) })
}
