package main

import (
	"bytes"
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/docker/go-units"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"

	"github.com/ferryxfer/ferry/internal/bench"
)

// table prints a row for each result, and the path whenever it changes.
func table(w io.Writer) func(bench.Result) error {
	header := fmt.Sprintf("%-8s %9s %9s %-10s %11s %11s %9s %9s  %s\n", "op", "size", "count", "layout", "p50 µs", "p99 µs", "GB/s", "CPU s/GB", "path")
	var last string
	return func(r bench.Result) (err error) {
		if t := r.Transfer; t != nil {
			path := t.Path.String()
			if path == last {
				path = "the same"
			}
			last = t.Path.String()
			_, err = fmt.Fprintf(w, "%s%-8s %9s %9d %-10s %11.2f %11.2f %9.2f %9.3f  %s\n", header, r.Op,
				units.BytesSize(float64(t.Size)), t.Count, t.Layout, t.Prepped.P50Us, t.Prepped.P99Us, t.Prepped.GBps, t.Prepped.CPUPerGB, path)
		} else {
			_, err = fmt.Fprintf(w, "%s%-39s %11.2f %11.2f\n", header, r.Op, r.RoundTrip.P50Us, r.RoundTrip.P99Us)
		}
		header = ""
		return err
	}
}

func asCSV(results []bench.Result) []byte {
	rows := [][]string{{"local", "remote", "op", "size", "count", "layout", "p50_us", "p99_us", "GBps", "cpu_s_per_GB", "path"}}
	for _, r := range results {
		var row []string
		for _, v := range []any{r.Local, r.Remote, r.Op, r.Size, r.Count, r.Layout, r.Prepped.P50Us, r.Prepped.P99Us, r.Prepped.GBps, r.Prepped.CPUPerGB, r.Path} {
			row = append(row, fmt.Sprint(v))
		}
		rows = append(rows, row)
	}
	var buf bytes.Buffer
	_ = csv.NewWriter(&buf).WriteAll(rows) // a buffer takes everything
	return buf.Bytes()
}

// saveChart draws a line for each operation and count of blocks.
func saveChart(path string, results []bench.Result) error {
	lines := map[string]plotter.XYs{}
	var ticks plot.ConstantTicks
	for _, r := range results {
		name := r.Op
		if r.Count > 1 {
			name = fmt.Sprintf("%s, %d %s blocks", r.Op, r.Count, r.Layout)
		}
		size := float64(r.Size)
		lines[name] = append(lines[name], plotter.XY{X: size, Y: size * float64(r.Count) / r.Prepped.P50Us / 1e3})
		ticks = append(ticks, plot.Tick{Value: size, Label: units.BytesSize(size)})
	}
	p := plot.New()
	p.Title.Text = fmt.Sprintf("%s to %s, over %s", results[0].Local, results[0].Remote, results[0].Path.Backend)
	p.X.Label.Text, p.X.Scale, p.X.Tick.Marker = "block size", plot.LogScale{}, ticks
	p.Y.Label.Text, p.Y.Min, p.Legend.Top, p.Legend.Left = "GB/s", 0, true, true
	p.Add(plotter.NewGrid())
	var series []any
	for _, name := range slices.Sorted(maps.Keys(lines)) {
		slices.SortFunc(lines[name], func(a, b plotter.XY) int { return cmp.Compare(a.X, b.X) })
		series = append(series, name, lines[name])
	}
	if err := plotutil.AddLinePoints(p, series...); err != nil {
		return err
	}
	p.X.Min, p.X.Max, p.Y.Max = p.X.Min/2, p.X.Max*2, p.Y.Max*1.1
	return p.Save(20*vg.Centimeter, 12*vg.Centimeter, path)
}
