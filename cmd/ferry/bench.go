package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/ferryxfer/ferry/internal/bench"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

type benchFlags struct {
	bench.Options
	pairing
	local, remote, layout string
	ops, cases            []string
	json                  bool
}

func newBench() *cobra.Command {
	var b benchFlags
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Time transfers between two agents",
		Long: `Time transfers between two agents. Each case is checked byte for byte first.

Both agents run on this host, unless one machine runs --serve and another --connect.`,
		Example: `  ferry bench --local vram --remote vram --cases 4Kx1,64Mx1,32Kx4096:s
  ferry bench --backend tcp --cases 64MiB --pingpong`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return b.run(cmd) },
	}
	f := cmd.Flags()
	f.StringVar(&b.Mode, "mode", "proc", "proc for two processes, or thread for two agents in one")
	f.StringVar(&b.local, "local", "dram", "the initiator's memory: dram or vram")
	f.StringVar(&b.remote, "remote", "dram", "the target's memory: dram or vram")
	f.IntVar(&b.GPU, "gpu", 0, "the initiator's CUDA device")
	f.IntVar(&b.RemoteGPU, "remote-gpu", 0, "the target's CUDA device (default: as --gpu)")
	f.BoolVar(&b.Alloc, "alloc", false, "time memory from Alloc, rather than from mmap or cuMemAlloc")
	f.StringSliceVar(&b.ops, "op", []string{"write", "read"}, "read, write or both")
	f.StringSliceVar(&b.cases, "cases", []string{"4Kx1", "1Mx1", "64Mx1", "32Kx4096:s"}, "SIZExCOUNT, with :s for scattered or :c for contiguous; or none")
	f.StringVar(&b.layout, "layout", "contiguous", "contiguous or scattered, for cases without :s or :c")
	f.IntVar(&b.Iters, "iters", 20000, "the most samples for each method")
	f.Float64Var(&b.Seconds, "seconds", 1.5, "the time for each case, shared by its three methods")
	f.Uint64Var(&b.Seed, "seed", 1, "the seed of the scattered layout")
	f.BoolVar(&b.PingPong, "pingpong", false, "also time the round trip of a notification")
	f.StringVar(&b.Label, "label", "", "copied to the output")
	f.BoolVar(&b.json, "json", false, "print one JSON object for each case")
	b.addFlags(cmd)
	return cmd
}

func oneOf(flag, value string, allowed ...string) error {
	if !slices.Contains(allowed, value) {
		return fmt.Errorf("--%s %q: use one of %v", flag, value, allowed)
	}
	return nil
}

func (b *benchFlags) parse(cmd *cobra.Command) error {
	errs := []error{oneOf("mode", b.Mode, "proc", "thread"), oneOf("layout", b.layout, "contiguous", "scattered"), nil, nil}
	b.Local, errs[2] = memreg.ParseKind(b.local)
	b.Remote, errs[3] = memreg.ParseKind(b.remote)
	if slices.Equal(b.ops, []string{"both"}) {
		b.ops = []string{"write", "read"}
	}
	for _, text := range b.ops {
		op, err := xfer.ParseOp(text)
		b.Ops, errs = append(b.Ops, op), append(errs, err)
	}
	for _, text := range slices.DeleteFunc(b.cases, func(text string) bool { return text == "none" }) {
		c, err := bench.ParseCase(text, b.layout == "scattered")
		b.Cases, errs = append(b.Cases, c), append(errs, err)
	}
	if b.Iters < 1 || !(b.Seconds >= 0 && b.Seconds <= 1e6) {
		errs = append(errs, errors.New("--iters must be at least 1, and --seconds between 0 and 1000000"))
	}
	if !cmd.Flags().Changed("remote-gpu") {
		b.RemoteGPU = b.GPU
	}
	return errors.Join(errs...)
}

func (b *benchFlags) run(cmd *cobra.Command) error {
	if err := b.parse(cmd); err != nil {
		return err
	}
	if b.serve {
		return b.serveTarget(cmd)
	}
	emit := table(cmd.OutOrStdout())
	if b.json {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		emit = func(r bench.Result) error { return encoder.Encode(r) }
	}
	return b.withTarget(cmd, b.Mode == "thread", func(ticket []byte) error {
		return bench.Run(cmd.Context(), b.Options, b.initiatorConfig(), ticket, emit)
	})
}

func table(w io.Writer) func(bench.Result) error {
	header := fmt.Sprintf("%-8s %9s %9s %-10s %11s %11s %9s  %s\n", "op", "size", "count", "layout", "p50 µs", "p99 µs", "GB/s", "path")
	return func(r bench.Result) (err error) {
		if t := r.Transfer; t != nil {
			_, err = fmt.Fprintf(w, "%s%-8s %9s %9d %-10s %11.2f %11.2f %9.2f  %v\n", header,
				r.Op, units.BytesSize(float64(t.Size)), t.Count, t.Layout, t.Prepped.P50Us, t.Prepped.P99Us, t.Prepped.GBps, t.Path)
		} else {
			_, err = fmt.Fprintf(w, "%s%-39s %11.2f %11.2f\n", header, r.Op, r.RoundTrip.P50Us, r.RoundTrip.P99Us)
		}
		header = ""
		return err
	}
}
