package main

// #include "shim.h"
import "C"

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/grpclog"
)

// Go ends the process when a write to os.Stderr finds a broken pipe, so every logger
// in the library feeds one queue instead. Logging never waits, since it may happen
// under any lock: when the queue is full, lines are counted and dropped.
const (
	maxLines  = 1024
	maxLine   = 4096
	flushTime = 500 * time.Millisecond
)

type line struct {
	level C.int
	text  string
}

var logs struct {
	level slog.LevelVar

	sync.Mutex
	changed    sync.Cond
	lines      []line
	dropped    int
	inHand     bool // a line has been taken, and its taker has not come back
	queueOnly  bool // the program takes the lines, with ferry_next_log
	delivering bool // deliver is running
}

// sink's lock is held while the callback runs. It is never taken with that of logs.
var sink struct {
	sync.Mutex
	callback C.ferry_log_callback
	arg      C.uintptr_t
}

func init() {
	logs.changed.L = &logs.Mutex
	logs.level.Set(slog.LevelWarn)
	slog.SetLogLoggerLevel(slog.LevelWarn) // for package log, which net/http uses
	slog.SetDefault(slog.New(handler{}))
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, slog.NewLogLogger(handler{}, slog.LevelError).Writer()))
}

// handler writes a record as its message, followed by key=value for each attribute.
type handler struct{ group, attrs string }

func (handler) Enabled(_ context.Context, level slog.Level) bool { return level >= logs.level.Level() }

func (h handler) WithGroup(name string) slog.Handler { return handler{h.group + name + ".", h.attrs} }

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	for _, attr := range attrs {
		h.add(attr)
	}
	return h
}

func (h *handler) add(attr slog.Attr) bool {
	h.attrs += fmt.Sprintf(" %s%s=%q", h.group, attr.Key, attr.Value.Resolve())
	return true
}

func (h handler) Handle(_ context.Context, r slog.Record) error {
	r.Attrs(h.add)
	text := r.Message + h.attrs
	logs.Lock()
	defer logs.Unlock()
	if len(logs.lines) == maxLines {
		logs.dropped++
		return nil
	}
	logs.lines = append(logs.lines, line{C.FERRY_LOG_INFO + C.int(r.Level)*10/4, strings.Clone(text[:min(len(text), maxLine)])})
	logs.changed.Broadcast()
	if !logs.queueOnly && !logs.delivering {
		logs.delivering = true
		go deliver()
	}
	return nil
}

// nextLine also notes that the line before has been dealt with. It needs the lock of logs.
func nextLine() (l line, ok bool) {
	switch logs.inHand = true; {
	case len(logs.lines) > 0:
		l, logs.lines = logs.lines[0], logs.lines[1:]
	case logs.dropped > 0:
		l, logs.dropped = line{C.FERRY_LOG_WARNING, fmt.Sprintf("ferry: %d log lines were dropped", logs.dropped)}, 0
	default:
		logs.inHand = false
		logs.changed.Broadcast()
	}
	return l, logs.inHand
}

// deliver empties the queue, on a thread that cannot get SIGPIPE and that ends with it.
func deliver() {
	runtime.LockOSThread()
	var pipe unix.Sigset_t
	pipe.Val[0] = 1 << (unix.SIGPIPE - 1)
	_ = unix.PthreadSigmask(unix.SIG_BLOCK, &pipe, nil) // the arguments are valid
	for {
		var l line
		more := false
		if logs.Lock(); !logs.queueOnly {
			l, more = nextLine()
		}
		logs.delivering = more
		if logs.Unlock(); !more {
			return
		}
		if !callBack(l) {
			_, _ = unix.Write(unix.Stderr, []byte(l.text+"\n")) // there is nowhere to report a failure
		}
	}
}

func callBack(l line) bool {
	sink.Lock()
	defer sink.Unlock()
	if sink.callback == nil {
		return false
	}
	text := C.CString(l.text)
	defer C.free(unsafe.Pointer(text))
	C.ferry_call_back(sink.callback, sink.arg, l.level, text)
	return true
}

// flushLogs waits, up to flushTime, until every line has been dealt with.
func flushLogs() {
	logs.Lock()
	defer logs.Unlock()
	late := false
	defer time.AfterFunc(flushTime, func() {
		logs.Lock()
		defer logs.Unlock()
		late = true
		logs.changed.Broadcast()
	}).Stop()
	for (len(logs.lines) > 0 || logs.inHand) && !late {
		logs.changed.Wait()
	}
}

func configureLogs(level C.int, queueOnly bool) {
	logs.level.Set(slog.Level((int(level) - C.FERRY_LOG_INFO) * 4 / 10))
	logs.Lock()
	defer logs.Unlock()
	logs.queueOnly = queueOnly
}

//export ferry_set_log
func ferry_set_log(level C.int, callback C.ferry_log_callback, arg C.uintptr_t) {
	sink.Lock()
	sink.callback, sink.arg = callback, arg
	sink.Unlock()
	configureLogs(level, false)
}

//export ferry_queue_logs
func ferry_queue_logs(level C.int) { configureLogs(level, true) }

//export ferry_next_log
func ferry_next_log(out *C.ferry_bytes) C.int {
	logs.Lock()
	defer logs.Unlock()
	for {
		if l, ok := nextLine(); ok {
			_ = give(out, []byte(l.text), nil) // it returns the nil
			return l.level
		}
		logs.changed.Wait()
	}
}
