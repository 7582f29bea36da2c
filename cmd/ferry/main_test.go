package main

import (
	"bytes"
	"encoding/csv"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/bench"
	"github.com/ferryxfer/ferry/internal/cuda/cudafake"
	"github.com/ferryxfer/ferry/internal/diagnose"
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

func TestBenchWritesCSVAndAChart(t *testing.T) {
	dir := t.TempDir()
	assert.Contains(t, program.Run(t, "bench --seconds 0.01 --cases 1M,4K,1Kx64:s --csv "+dir+"/a.csv --chart "+dir+"/a.SVG"), "p99 µs")
	text, err := os.ReadFile(dir + "/a.csv")
	require.NoError(t, err)
	rows, err := csv.NewReader(bytes.NewReader(text)).ReadAll()
	require.NoError(t, err)
	require.Len(t, rows, 7)
	assert.Equal(t, []string{"dram", "dram", "read", "1024", "64", "scattered"}, rows[6][:6])
	text, err = os.ReadFile(dir + "/a.SVG")
	require.NoError(t, err)
	assert.Contains(t, string(text), "write, 64 scattered blocks")
}

func TestInfo(t *testing.T) {
	t.Setenv(cudafake.Env, "0,1,3")
	assert.Regexp(t, `(?s)from 1 +NVLink +self +staged.*nvlink +yes.*GPUs 0 and 2 have no peer access.*tcp +yes`, program.Run(t, "info"))

	t.Setenv(cudafake.Env, "none")
	var h diagnose.Host
	require.NoError(t, json.Unmarshal([]byte(program.Run(t, "info --json")), &h))
	assert.False(t, h.Backends[0].Usable)
	assert.Contains(t, h.Backends[0].Problems[0].Fix, "--gpus all")
}

func TestCheck(t *testing.T) {
	t.Setenv(cudafake.Env, "0,1")
	assert.Regexp(t, `GPU 0 +GPU 1 .* ms .* 450 GB/s \(NVLink\) +nvlink: .*over NVLink`, program.Run(t, "check --size 1M"))
	assert.Regexp(t, `GPU 1 +host .* tcp: `, program.Run(t, "check --size 1M --connect "+program.Serve(t, "check --serve --backend tcp")))

	t.Setenv(cudafake.Env, "0,3")
	assert.Regexp(t, `(?s)GPU 0 to GPU 1 fell back. nvlink: no peer access .* the chipset .*2 of 9 pairs`, program.Fail(t, "check --size 1M"))
}

func TestVersionAndCompletion(t *testing.T) {
	assert.Contains(t, program.Run(t, "--version"), "ferry version")
	assert.Contains(t, program.Run(t, "__complete bench --local v"), "vram")
}

func TestBadFlagsAreNamed(t *testing.T) {
	for args, words := range map[string]string{
		"--cases 4Kx": `case "4Kx"`, "--local disk": `"disk"`, "--op copy": `"copy"`, "--backend rdma": `unknown backend "rdma"`,
		"--chart a.gif": `"gif"`, "--csv /no/such/a.csv": "no such file", "--connect ???": "not the line that --serve printed", "--local vram --gpu 99": "no CUDA device 99",
	} {
		assert.Contains(t, program.Fail(t, "bench "+args), words)
	}
}
