package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/testenv/program"
)

func TestMain(m *testing.M) { program.Main(m, main) }

func TestEveryRankChecksItsShards(t *testing.T) {
	t.Setenv("FERRY_BACKENDS", "tcp")
	assert.Equal(t, 3, strings.Count(program.Run(t, "-ranks 3 -max 300K"), "checked"))
}
