package main

import (
	"fmt"
	"io"
	"log/slog"
	"slices"

	"github.com/spf13/cobra"

	"github.com/ferryxfer/ferry/internal/bench"
	"github.com/ferryxfer/ferry/internal/cuda"
	"github.com/ferryxfer/ferry/internal/diagnose"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

func newCheck() *cobra.Command {
	var p pairing
	size := "256MiB"
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Find out why transfers are slow",
		Long: `Move checked data between two processes, for each pair of GPUs and kinds of memory.
Show the path, the time to the first byte, and the rate beside what the link should give.
It fails if any pair falls back to a slower route.
Both processes run on this host, unless one machine runs --serve and another --connect.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			large, err := bench.ParseCase(size, false)
			if err != nil {
				return err
			}
			p.config.Logger = slog.New(slog.DiscardHandler) // the report has the fallbacks
			return p.withTarget(cmd, false, func(target *bench.Target) error { return check(cmd.OutOrStdout(), target, large) })
		},
	}
	cmd.Flags().StringVar(&size, "size", size, "the size of the transfer that measures the rate")
	p.addFlags(cmd)
	return cmd
}

func check(w io.Writer, target *bench.Target, large bench.Case) error {
	theirs, err := target.Survey()
	if err != nil {
		return err
	}
	from, to := diagnose.Survey().Ends(), theirs.Ends()
	if driver, err := cuda.Open(); err == nil {
		// Host memory reaches a GPU through one that the process works on. Let that be each in turn.
		for dev := range driver.Devices() {
			_ = driver.Within(dev, func() {}) // its rows report a failure
		}
	}
	bar := newProgress(len(from) * len(to))
	defer bar.end()
	const row = "%-7s %-7s %10s %11s %11s  %-24s %s\n"
	_ = bar.clear(func() (err error) {
		_, err = fmt.Fprintf(w, row, "from", "to", "first byte", "write", "read", "should give", "path")
		return err
	})
	var bad int
	var findings []string
	for _, a := range from {
		for _, b := range to {
			v := checkPair(target, a, b, large)
			if v.failed {
				bad++
			}
			findings = append(findings, v.findings...)
			if err := bar.step(func() error {
				_, err := fmt.Fprintf(w, row, a, b, v.first, v.rates[0], v.rates[1], v.expected, v.path)
				return err
			}); err != nil {
				return err
			}
		}
	}
	bar.end()
	for _, finding := range findings {
		fmt.Fprintln(w, "\n"+finding)
	}
	if bad > 0 {
		return fmt.Errorf("%d of %d pairs failed or fell back to a slower route", bad, len(from)*len(to))
	}
	return nil
}

type verdict struct {
	first, expected, path string
	rates                 [2]string
	failed                bool
	findings              []string
}

func checkPair(target *bench.Target, a, b diagnose.End, large bench.Case) (v verdict) {
	var results []bench.Result
	err := target.Run(bench.Options{
		Local: a.Kind, GPU: a.GPU, Remote: b.Kind, RemoteGPU: b.GPU, Iters: 20, Seconds: 0.15,
		Ops: []xfer.Op{xfer.Write, xfer.Read}, Cases: []bench.Case{{Size: 1, Count: 1}, large},
	}, func(r bench.Result) error {
		results = append(results, r)
		return nil
	})
	if err != nil {
		return verdict{path: "failed", failed: true, findings: []string{fmt.Sprintf("%v to %v failed: %v", a, b, err)}}
	}
	write, read := results[1], results[3]
	link, expected := diagnose.Link(a, b)
	if expected == 0 {
		link, expected = "typical", float64(large.Size)*float64(large.Count)/float64(write.Typical)
	}
	v = verdict{
		first: fmt.Sprintf("%.1f ms", results[0].FirstXferMs), expected: fmt.Sprintf("%s (%s)", rate(expected), link),
		path:  write.Path.Backend + ": " + write.Path.Mechanism,
		rates: [2]string{fmt.Sprintf("%.1f GB/s", write.Repost.GBps), fmt.Sprintf("%.1f GB/s", read.Repost.GBps)},
	}
	if i := slices.IndexFunc(results, func(r bench.Result) bool { return r.Path.Fallback }); i >= 0 {
		v.failed, v.findings = true, []string{fmt.Sprintf("%v to %v fell back. %s", a, b, results[i].Path.Reason)}
	} else if min(write.Repost.GBps, read.Repost.GBps) < expected/3 {
		v.findings = []string{fmt.Sprintf("%v to %v has under a third of its rate: %s", a, b, suspect(a, b, write.Path))}
	}
	return v
}

// suspect names the likeliest cause of a low rate on a route that did not fall back.
func suspect(a, b diagnose.End, path xfer.Path) string {
	for _, e := range []diagnose.End{a, b} {
		if e.Kind == memreg.VRAM && e.GPUs[e.GPU].Degraded != "" {
			return fmt.Sprintf("%v: %s.", e, e.GPUs[e.GPU].Degraded)
		}
	}
	switch path.Backend {
	case "tcp":
		return "it goes by TCP (" + path.Reason + "), which the network or the cores limit."
	case "shm":
		return "host copies need free cores, up to twelve."
	}
	return "look for other work on the GPUs or the link."
}
