package main

// #include "shim.h"
import "C"

import (
	"errors"
	"math/bits"
	"unsafe"

	"github.com/ferryxfer/ferry/xfer"
)

// errorCodes gives each sentinel its constant in ferry.h. The numbers are part of
// the C ABI: a new sentinel takes a new one.
var errorCodes = []struct {
	sentinel error
	code     C.int
}{
	{xfer.ErrHeld, C.FERRY_ERR_HELD},
	{xfer.ErrClosed, C.FERRY_ERR_CLOSED},
	{xfer.ErrCanceled, C.FERRY_ERR_CANCELED},
	{xfer.ErrFenced, C.FERRY_ERR_FENCED},
	{xfer.ErrPeerDown, C.FERRY_ERR_PEER_DOWN},
	{xfer.ErrTimeout, C.FERRY_ERR_TIMEOUT},
	{xfer.ErrStale, C.FERRY_ERR_STALE},
	{xfer.ErrFault, C.FERRY_ERR_FAULT},
	{xfer.ErrBacklog, C.FERRY_ERR_BACKLOG},
	{xfer.ErrSlowPath, C.FERRY_ERR_SLOW_PATH},
	{xfer.ErrNoRoute, C.FERRY_ERR_NO_ROUTE},
	{xfer.ErrNotSupported, C.FERRY_ERR_NOT_SUPPORTED},
	{xfer.ErrLimit, C.FERRY_ERR_LIMIT},
	{xfer.ErrActive, C.FERRY_ERR_ACTIVE},
	{xfer.ErrNotPosted, C.FERRY_ERR_NOT_POSTED},
	{xfer.ErrBadMetadata, C.FERRY_ERR_BAD_METADATA},
	{xfer.ErrUnknownPeer, C.FERRY_ERR_UNKNOWN_PEER},
	{xfer.ErrMismatch, C.FERRY_ERR_MISMATCH},
	{xfer.ErrNotRegistered, C.FERRY_ERR_NOT_REGISTERED},
	{xfer.ErrInvalid, C.FERRY_ERR_INVALID},
	{xfer.ErrUnconfirmed, C.FERRY_ERR_UNCONFIRMED},
}

// result records err for the calling thread, on which an exported function runs.
// Of the codes that apply, it returns the one nearest to zero.
func result(err error) C.int {
	if err == nil {
		return C.FERRY_OK
	}
	var codes uint32 // bit n is set if code -n applies
	for _, e := range errorCodes {
		if errors.Is(err, e.sentinel) {
			codes |= 1 << -e.code
		}
	}
	text := err.Error()
	C.ferry_set_error((*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text)), C.uint32_t(codes))
	return -C.int(bits.TrailingZeros32(codes | 1<<-C.FERRY_ERR_INVALID))
}
