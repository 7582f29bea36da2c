//go:build cgo

package main

import (
	"errors"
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
	sentinels, err := os.ReadFile("../../xfer/errors.go")
	require.NoError(t, err)
	require.Len(t, errorCodes, strings.Count(string(sentinels), "= errors.New("), "every sentinel needs a code")

	var all []error
	var names []string
	for i, e := range errorCodes {
		name := xfer.KindOf(e.sentinel)
		require.EqualValues(t, -1-i, e.code, name)
		require.Contains(t, string(header), fmt.Sprintf("FERRY_ERR_%s = %d,", strings.ToUpper(name), e.code))
		all, names = append(all, e.sentinel), append(names, name)
	}
	require.Equal(t, xfer.KindsOf(errors.Join(all...)), names, "C and Go agree on which error says most")
	for i, e := range errorCodes[:len(all)-1] { // the last comes only with another
		require.Equal(t, e.code, result(errors.Join(all[i:]...)))
	}
}
