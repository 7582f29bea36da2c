package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/bench"
	"github.com/ferryxfer/ferry/internal/testenv/program"
)

func TestMain(m *testing.M) { program.Main(m, main) }

func results(t *testing.T, args string) (all []bench.Result) {
	t.Helper()
	for line := range strings.Lines(program.Run(t, "bench --json --seconds 0.01 "+args)) {
		all = append(all, bench.Result{})
		require.NoError(t, json.Unmarshal([]byte(line), &all[len(all)-1]))
	}
	return all
}

func TestBenchVerifiesAndTimesEachCase(t *testing.T) {
	for args, backend := range map[string]string{
		"": "shm", "--mode thread --alloc": "shm", "--local VRAM --remote vram": "nvlink", "--backend tcp --plaintext --remote vram": "tcp",
	} {
		all := results(t, "--cases 4KiB,1Kx100:s --pingpong --label x "+args)
		require.Len(t, all, 5)
		for _, r := range all[:4] {
			assert.True(t, r.Verified && r.Prepped.P50Us > 0 && r.Label == "x")
			assert.Equal(t, backend, r.Path.Backend)
		}
		assert.Equal(t, "scattered", all[1].Layout)
		assert.Positive(t, all[4].RoundTrip.P50Us)
	}
}

func TestBenchBetweenTwoCommands(t *testing.T) {
	ticket := program.Serve(t, "bench --serve --backend tcp")
	assert.Equal(t, "tcp", results(t, "--cases 1M --op read --connect "+ticket)[0].Path.Backend)
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, words := range map[string]string{
		"--cases 4Kx": `case "4Kx"`, "--local disk": `"disk"`, "--op copy": `"copy"`, "--backend rdma": `unknown backend "rdma"`,
		"--connect ???": "not the line that --serve printed", "--local vram --gpu 99": "no CUDA device 99",
	} {
		assert.Contains(t, program.Fail(t, "bench "+args), words)
	}
}
