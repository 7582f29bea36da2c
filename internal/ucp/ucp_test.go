//go:build cgo

package ucp

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/ferryxfer/ferry/internal/rawmem"
	"github.com/ferryxfer/ferry/internal/testenv"
	"github.com/ferryxfer/ferry/memreg"
)

func TestDeclarations(t *testing.T) {
	testenv.CompileAgainst(t, "FERRY_TEST_UCX_HEADERS", `
#include <ucp/api/ucp.h>
namespace ours {
#include "abi.h"
#define X(name, value) static_assert(name == value, #name);
FERRY_UCP_CONSTANTS(X)
#undef X
#define X(a, b, field) static_assert(offsetof(a, field) == offsetof(b, field) && sizeof(a) >= sizeof(b), #a "." #field);
FERRY_UCP_FIELDS(X)
#undef X
#define X(result, name, params, args) static_assert(alike((result (*) params)nullptr, name), #name);
FERRY_UCP_FUNCTIONS(X)
}
`)
}

func TestPutAndGet(t *testing.T) {
	testenv.Loopback()
	_, err := Load()
	testenv.Need(t, "UCX, which make test fetches", err)
	c, err := NewContext(map[string]string{"TLS": "tcp", "RNDV_THRESH": "inf"})
	require.NoError(t, err)
	defer c.Close()

	const size = 1 << 20
	var workers [2]*Worker
	var memory [2]memreg.Desc
	var mems [2]Mem
	var packed []byte
	for i := range workers {
		list, free, err := rawmem.Alloc(memreg.DRAM, size, 0)
		require.NoError(t, err)
		defer free()
		memory[i] = list.Descs[0]
		mems[i], packed, err = c.Map(memory[i].Addr, size, false)
		require.NoError(t, err)
		defer c.Unmap(mems[i])
		workers[i], err = c.NewWorker()
		require.NoError(t, err)
		defer workers[i].Close()
	}
	address, err := workers[1].Address()
	require.NoError(t, err)
	require.NoError(t, workers[0].Connect(address))
	key, err := workers[0].Unpack(packed)
	require.NoError(t, err)
	defer workers[0].Destroy(key)

	for from, put := range []bool{true, false} {
		require.NoError(t, rawmem.Fill(memreg.DRAM, memory[from], rawmem.Pattern(uint64(from))))
		workers[0].Post(3, []Op{{memory[0].Addr, memory[1].Addr, 1, mems[0], key}, {memory[0].Addr + 1, memory[1].Addr + 1, size - 1, mems[0], key}}, put, false, put)
		for ended := false; !ended; ended, err = workers[0].Ended(3) {
			workers[0].Progress()
			workers[1].Progress()
		}
		require.NoError(t, err)
		require.NoError(t, rawmem.Check(memreg.DRAM, memory[1-from], rawmem.Pattern(uint64(from))))
	}
	assert.Equal(t, []string{"tcp/lo"}, workers[0].Transports())
}

func FuzzCheckKey(f *testing.F) {
	f.Add([]byte("\x05\x00\x00\x00\x00\x00\x00\x00\x00\x02ab\x01c"))
	f.Add([]byte("\xff\xff\xff\xff\xff\xff\xff\xff\x00\xff"))
	f.Fuzz(func(t *testing.T, key []byte) {
		domains, err := CheckKey(key)
		at := 9
		for range domains {
			at += 1 + int(key[at])
		}
		require.True(t, err != nil || at <= len(key), "UCX would read past the end")
	})
}

func FuzzTransports(f *testing.F) {
	f.Add("#    lane[0]:  3:rc_verbs/rxe0:1.0 md[1]  -> md[1]/ib/sysdev[255] rma_bw#0 am\n")
	f.Fuzz(func(t *testing.T, description string) {
		for _, name := range transports(description) {
			require.Contains(t, description, name)
		}
	})
}
