//go:build cgo

package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/xfer"
)

func TestErrorCodesFollowTheKinds(t *testing.T) {
	header, err := os.ReadFile("ferry.h")
	require.NoError(t, err)
	for i, kind := range xfer.Kinds {
		require.Contains(t, string(header), fmt.Sprintf("FERRY_ERR_%s = %d,", strings.ToUpper(kind.Name), -1-i))
	}
}
