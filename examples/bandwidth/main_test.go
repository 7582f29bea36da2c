package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/testenv/program"
)

func TestMain(m *testing.M) { program.Main(m, main) }

func TestSweep(t *testing.T) {
	assert.Regexp(t, `(?s)^VRAM.* 8B .* 20MiB .*nvlink`, program.Run(t, "-max 20M"))
	t.Setenv(cudafake.Env, "none")
	assert.Regexp(t, `(?s)^DRAM.* 8B .* 1MiB .*shm`, program.Run(t, "-max 1MiB"))
	assert.Contains(t, program.Fail(t, "-max lots"), `"lots"`)
}
