package main

import (
	"os"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// progress is a bar below the output, if there is a terminal. A failure to draw it is ignored.
type progress struct{ bar *progressbar.ProgressBar }

func newProgress(steps int) progress {
	return progress{progressbar.NewOptions(max(steps, 1), progressbar.OptionSetWriter(os.Stderr), progressbar.OptionShowCount(),
		progressbar.OptionClearOnFinish(), progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionSetVisibility(term.IsTerminal(int(os.Stderr.Fd()))))}
}

// clear takes the bar off the screen while show runs.
func (p progress) clear(show func() error) error {
	if term.IsTerminal(int(os.Stderr.Fd())) {
		_ = p.bar.Clear()
	}
	return show()
}

func (p progress) step(show func() error) error {
	defer func() { _ = p.bar.Add(1) }()
	return p.clear(show)
}

func (p progress) end() { _ = p.bar.Finish() }
