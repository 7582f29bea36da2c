package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/ferryxfer/ferry/internal/testenv/program"
)

func TestMain(m *testing.M) { program.Main(m, main) }

func TestEveryRankMatchesOneProcess(t *testing.T) {
	assert.Equal(t, 5, strings.Count(program.Run(t, "-ranks 5 -side 67 -steps 40"), "match after 40 steps"))
}
