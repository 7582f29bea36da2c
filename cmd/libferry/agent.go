package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"os"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/ferryxfer/ferry/agent"
	"github.com/ferryxfer/ferry/memreg"
	"github.com/ferryxfer/ferry/metadata/etcd"
	"github.com/ferryxfer/ferry/xfer"
)

// instance is an agent, and what C cannot hold for it.
type instance struct {
	*agent.Agent
	buffers   sync.Map // from Alloc, by address
	directory *etcd.Directory
	collector prometheus.Collector
}

func withAgent(h C.ferry_handle, f func(*instance) error) C.int {
	return with(h, func(a, _ *instance) error { return f(a) })
}

func parseSettings(text string) (agent.Config, error) {
	var settings struct {
		agent.Config
		Timeout string
	}
	decoder := json.NewDecoder(strings.NewReader(cmp.Or(text, "{}")))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&settings)
	if err == nil && settings.Timeout != "" {
		settings.Config.Timeout, err = time.ParseDuration(settings.Timeout)
	}
	if err != nil {
		return agent.Config{}, xfer.Errorf(xfer.ErrInvalid, "the settings: %w", err)
	}
	return settings.Config, nil
}

// syncEnvironment shows Go the variables that the program has changed since the library loaded.
func syncEnvironment() {
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		cName := C.CString(name)
		if C.getenv(cName) == nil {
			_ = os.Unsetenv(name) // it cannot fail
		}
		C.free(unsafe.Pointer(cName))
	}
	for entry := C.environ; entry != nil && *entry != nil; entry = (**C.char)(unsafe.Add(unsafe.Pointer(entry), unsafe.Sizeof(*entry))) {
		if name, value, _ := strings.Cut(C.GoString(*entry), "="); os.Getenv(name) != value {
			_ = os.Setenv(name, value) // a name that it rejects is none of ours
		}
	}
}

//export ferry_agent_new
func ferry_agent_new(name, settings *C.text) C.ferry_handle {
	syncEnvironment()
	a := new(instance)
	config, err := parseSettings(goString(settings))
	if err == nil {
		err = a.start(goString(name), config)
	}
	return newHandle(a, a, err)
}

//export ferry_agent_close
func ferry_agent_close(h C.ferry_handle) C.int {
	a, err := produce(h, func(_ context.Context, _, a *instance) (*instance, error) {
		defer flushLogs()
		err := a.Close()
		a.stop()
		return a, err
	})
	if a != nil {
		handles.Lock()
		defer handles.Unlock()
		maps.DeleteFunc(handles.objects, func(_ C.ferry_handle, o object) bool { return o.owner == a })
	}
	return result(err)
}

//export ferry_register
func ferry_register(h C.ferry_handle, kind C.int, descs *C.const_desc, n C.size_t, label *C.text) C.int {
	return withAgent(h, func(a *instance) error { return a.RegisterMem(list(kind, descs, n), agent.WithLabel(goString(label))) })
}

//export ferry_deregister
func ferry_deregister(h C.ferry_handle, kind C.int, descs *C.const_desc, n C.size_t) C.int {
	ranges := copyList(kind, descs, n)
	return await(h, func(ctx context.Context, a *instance) error { return a.DeregisterMem(ctx, ranges) })
}

//export ferry_alloc
func ferry_alloc(h C.ferry_handle, kind C.int, desc *C.ferry_desc, label *C.text) C.int {
	return withAgent(h, func(a *instance) error {
		b, err := a.Alloc(memreg.Kind(small(kind)), uint64(desc.len), agent.OnDevice(int(desc.device)), agent.WithLabel(goString(label)))
		if err == nil {
			desc.addr = C.uint64_t(b.Descs[0].Addr)
			a.buffers.Store(desc.addr, b)
		}
		return err
	})
}

//export ferry_free
func ferry_free(h C.ferry_handle, addr C.uint64_t) C.int {
	return await(h, func(ctx context.Context, a *instance) error {
		found, _ := a.buffers.Load(addr)
		b, _ := found.(*agent.Buffer)
		err := a.Free(ctx, b)
		if err == nil {
			a.buffers.CompareAndDelete(addr, b)
		}
		return err
	})
}

//export ferry_get_metadata
func ferry_get_metadata(h C.ferry_handle, out *C.ferry_bytes) C.int {
	return withAgent(h, func(a *instance) error {
		blob, err := a.GetLocalMD()
		return give(out, blob, err)
	})
}

//export ferry_get_partial_metadata
func ferry_get_partial_metadata(h C.ferry_handle, kind C.int, descs *C.const_desc, n C.size_t, out *C.ferry_bytes) C.int {
	return withAgent(h, func(a *instance) error {
		blob, err := a.GetLocalPartialMD(list(kind, descs, n))
		return give(out, blob, err)
	})
}

//export ferry_load_metadata
func ferry_load_metadata(h C.ferry_handle, blob C.data, n C.size_t, out *C.ferry_bytes) C.int {
	return withAgent(h, func(a *instance) error {
		name, err := a.LoadRemoteMD(bytesAt(blob, n))
		return give(out, []byte(name), err)
	})
}

//export ferry_invalidate_metadata
func ferry_invalidate_metadata(h C.ferry_handle, peer *C.text) C.int {
	name := goString(peer)
	return await(h, func(_ context.Context, a *instance) error { return a.InvalidateRemoteMD(name) })
}

//export ferry_check_metadata
func ferry_check_metadata(h C.ferry_handle, peer *C.text, kind C.int, descs *C.const_desc, n C.size_t) C.int {
	return withAgent(h, func(a *instance) error { return a.CheckRemoteMD(goString(peer), list(kind, descs, n)) })
}

//export ferry_remote_list
func ferry_remote_list(h C.ferry_handle, peer, label *C.text, out *C.ferry_bytes) C.int {
	var found memreg.List
	code := withAgent(h, func(a *instance) (err error) {
		found, err = a.RemoteList(goString(peer), goString(label))
		return give(out, view[byte](unsafe.SliceData(found.Descs), C.size_t(len(found.Descs))*C.sizeof_ferry_desc), err)
	})
	return cmp.Or(code, C.int(found.Kind))
}

//export ferry_connect
func ferry_connect(h C.ferry_handle, peer *C.text) C.int {
	name := goString(peer)
	return await(h, func(ctx context.Context, a *instance) error { return a.MakeConnection(ctx, name) })
}

//export ferry_fence
func ferry_fence(h C.ferry_handle, peer *C.text) C.int {
	name := goString(peer)
	return await(h, func(ctx context.Context, a *instance) error { return a.FencePeer(ctx, name) })
}
