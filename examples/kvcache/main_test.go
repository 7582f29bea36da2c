package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/testenv/program"
)

func TestMain(m *testing.M) { program.Main(m, main) }

func TestPullAndPush(t *testing.T) {
	for args, want := range map[string]string{
		"":                           "decode pulled 192 blocks, 6 MiB",
		"-push":                      "prefill pushed 192 blocks, 6 MiB",
		"-prefill-tp 8 -decode-tp 2": "decode pulled 24576 blocks, 6 MiB",
		"-push -decode-tp 4":         "prefill pushed 12288 blocks",
	} {
		out := program.Run(t, "-tokens 48 "+args)
		assert.Contains(t, out, want)
		assert.Contains(t, out, "by nvlink")
		assert.Contains(t, out, "decode checked")
	}
}

func TestTwoCommandsWithoutAGPU(t *testing.T) {
	t.Setenv(cudafake.Env, "none")
	t.Setenv("FERRY_BACKENDS", "tcp")
	assert.Regexp(t, `(?s)by tcp.*checked 48 tokens in DRAM`, program.Run(t, "-tokens 48 -connect "+program.Serve(t, "-serve")))
}
