package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/ferryxfer/ferry/internal/bench"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/xfer"
)

type benchFlags struct {
	bench.Options
	pairing
	local, remote, layout string
	csv, chart            string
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
  ferry bench --backend tcp --cases 64MiB --pingpong
  ferry bench --cases 4K,64K,1M,16M,256M --csv sweep.csv --chart sweep.png`,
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
	f.StringVar(&b.csv, "csv", "", "also write the cases to this `file`")
	f.StringVar(&b.chart, "chart", "", "also draw bandwidth against block size in this .png, .svg or .pdf `file`")
	b.addFlags(cmd)
	complete(cmd, "mode", "proc", "thread")
	complete(cmd, "local", "dram", "vram")
	complete(cmd, "remote", "dram", "vram")
	complete(cmd, "op", "read", "write", "both")
	complete(cmd, "layout", "contiguous", "scattered")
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
	return b.withTarget(cmd, b.Mode == "thread", func(target *bench.Target) error {
		var results []bench.Result
		show := table(cmd.OutOrStdout())
		if b.json {
			encoder := json.NewEncoder(cmd.OutOrStdout())
			show = func(r bench.Result) error { return encoder.Encode(r) }
		}
		// The files are made first, so that a bad path does not cost a run.
		save, err := b.createFiles()
		if err != nil {
			return err
		}
		bar := newProgress(len(b.Ops) * len(b.Cases))
		defer bar.end()
		err = target.Run(b.Options, func(r bench.Result) error {
			if r.Transfer != nil {
				results = append(results, r)
			}
			return bar.step(func() error { return show(r) })
		})
		return errors.Join(err, save(results))
	})
}

// createFiles returns the function that fills them.
func (b *benchFlags) createFiles() (save func([]bench.Result) error, err error) {
	format := strings.ToLower(strings.TrimPrefix(filepath.Ext(b.chart), "."))
	if b.chart != "" {
		err = oneOf("chart's extension", format, "png", "svg", "pdf")
	}
	for _, path := range []string{b.csv, b.chart} {
		if path != "" && err == nil {
			var f *os.File
			if f, err = os.OpenFile(path, os.O_CREATE|os.O_WRONLY, 0o666); err == nil {
				err = f.Close()
			}
		}
	}
	return func(results []bench.Result) (err error) {
		if b.csv != "" && len(results) > 0 {
			err = os.WriteFile(b.csv, asCSV(results), 0o666)
		}
		if b.chart != "" && len(results) > 0 {
			err = errors.Join(err, saveChart(b.chart, results))
		}
		return err
	}, err
}
