package main

// #include "shim.h"
import "C"

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/ferryxfer/ferry/xfer"
)

//export ferry_notify
func ferry_notify(h C.ferry_handle, peer *C.text, msg C.data, n C.size_t) C.int {
	name, text := goString(peer), bytes.Clone(bytesAt(msg, n))
	return await(h, func(ctx context.Context, a *instance) error { return a.GenNotifContext(ctx, name, text) })
}

//export ferry_try_notify
func ferry_try_notify(h C.ferry_handle, peer *C.text, msg C.data, n C.size_t) C.int {
	sent := false
	code := withAgent(h, func(a *instance) (err error) {
		sent, err = a.TryGenNotif(goString(peer), bytesAt(msg, n))
		return err
	})
	if code == C.FERRY_OK && !sent {
		return C.FERRY_IN_PROGRESS
	}
	return code
}

//export ferry_get_notifs
func ferry_get_notifs(h C.ferry_handle, seconds C.double, out **C.ferry_notif) C.int64_t {
	var notes []xfer.Notif
	code := withAgent(h, func(a *instance) error {
		if notes = a.GetNotifs(); len(notes) > 0 || seconds == 0 {
			return nil
		}
		ctx, cancel := within(seconds)
		defer cancel()
		note, err := a.WaitNotif(ctx)
		if err == nil {
			notes = append(notes, note)
		} else if note.From == "" && errors.Is(err, context.DeadlineExceeded) {
			return nil
		}
		return err
	})
	if len(notes) > 0 {
		*out = pack(notes)
	}
	return cmp.Or(C.int64_t(code), C.int64_t(len(notes)))
}

// pack makes one allocation: the array, and then the text that it points to.
func pack(notes []xfer.Notif) *C.ferry_notif {
	header := len(notes) * C.sizeof_ferry_notif
	size := header
	for _, note := range notes {
		size += len(note.From) + len(note.Msg) + 2
	}
	block := C.calloc(1, C.size_t(size))
	array, rest := unsafe.Slice((*C.ferry_notif)(block), len(notes)), unsafe.Slice((*byte)(block), size)[header:]
	place := func(text []byte) *C.char {
		at := &rest[0]
		rest = rest[copy(rest, text)+1:]
		return (*C.char)(unsafe.Pointer(at))
	}
	for i, note := range notes {
		array[i] = C.ferry_notif{place([]byte(note.From)), place(note.Msg), C.size_t(len(note.Msg))}
	}
	return &array[0]
}

//export ferry_get_events
func ferry_get_events(h C.ferry_handle, out *C.ferry_bytes) C.int {
	return withAgent(h, func(a *instance) error {
		events := []map[string]any{}
		for _, e := range a.GetEvents() {
			var text string
			if e.Err != nil {
				text = e.Err.Error()
			}
			events = append(events, map[string]any{"peer": e.Peer, "kind": e.Kind.String(), "error": text, "count": e.Count})
		}
		return giveJSON(out, events)
	})
}
