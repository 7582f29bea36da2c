// ferry's C interface. Each function is the Go method of the like name in
// package agent, whose documentation has the details, and is safe from any thread.
//
// A negative result is an error, which ferry_error explains. Arguments are not
// used after the call returns.
#ifndef FERRY_H
#define FERRY_H
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { FERRY_DRAM, FERRY_VRAM };  // kinds of memory
enum { FERRY_READ, FERRY_WRITE }; // operations

// Results. Where several errors apply, the result is the one listed first.
enum {
  FERRY_IN_PROGRESS = 1,
  FERRY_OK = 0,
  FERRY_ERR_HELD = -1,
  FERRY_ERR_CLOSED = -2,
  FERRY_ERR_CANCELED = -3,
  FERRY_ERR_FENCED = -4,
  FERRY_ERR_PEER_DOWN = -5,
  FERRY_ERR_TIMEOUT = -6,
  FERRY_ERR_STALE = -7,
  FERRY_ERR_FAULT = -8,
  FERRY_ERR_BACKLOG = -9,
  FERRY_ERR_SLOW_PATH = -10,
  FERRY_ERR_NO_ROUTE = -11,
  FERRY_ERR_NOT_SUPPORTED = -12,
  FERRY_ERR_LIMIT = -13,
  FERRY_ERR_ACTIVE = -14,
  FERRY_ERR_NOT_POSTED = -15,
  FERRY_ERR_BAD_METADATA = -16,
  FERRY_ERR_UNKNOWN_PEER = -17,
  FERRY_ERR_MISMATCH = -18,
  FERRY_ERR_NOT_REGISTERED = -19,
  FERRY_ERR_INVALID = -20,
  FERRY_ERR_UNCONFIRMED = -21, // comes only with another: see ferry_error_is
};

// The calling thread's latest error: its text, and whether code applies to it.
const char *ferry_error(void);
int ferry_error_is(int code);

// An agent, a prepared list, a request or a call; or, if negative, an error. Numbers are never reused.
typedef int64_t ferry_handle;

// Memory that a call returns. A NUL follows the bytes. Free data with free().
typedef struct { char *data; size_t len; } ferry_bytes;

typedef struct { uint64_t addr, len; int64_t device; } ferry_desc;
// Count blocks of len bytes, each stride bytes after the one before.
typedef struct { uint64_t addr, len; int64_t device; uint64_t stride, count; } ferry_run;

// Logs. They are for the whole process. By default, warnings and errors go to stderr,
// and are dropped if it is broken. Up to 1024 lines wait their turn; any more are
// counted and dropped. Closing an agent waits up to 0.5 s for those that wait.

enum { FERRY_LOG_DEBUG = 10, FERRY_LOG_INFO = 20, FERRY_LOG_WARNING = 30, FERRY_LOG_ERROR = 40 };
typedef void (*ferry_log_callback)(uintptr_t arg, int level, const char *line);

// Sends lines of that level and above to a callback, or with NULL to stderr. The callback
// gets one line at a time, on a thread of ferry's, and may call any function but this one.
// Once this returns, the callback before it is no longer running.
void ferry_set_log(int level, ferry_log_callback callback, uintptr_t arg);
// For a runtime that cannot be called from a foreign thread: keeps such lines for ferry_next_log.
void ferry_queue_logs(int level);
// Waits for a line, and returns its level. One thread calls it, again as soon as it has dealt with a line.
int ferry_next_log(ferry_bytes *line);

// Calls give a deadline to a function that may wait for a peer, and a way to stop it.
// Those functions are ferry_agent_close, _deregister, _free, _invalidate_metadata,
// _connect, _fence, _cancel, _get_path, _estimate, _notify, and the four of discovery.
//
// Pass a call to one of them in place of its target, which is an agent or a request. The
// function then starts in the background, and returns FERRY_ERR_ACTIVE until it has ended:
// use ferry_wait on the call, and repeat the function for its result. Then release the call.
//
// A deadline or a stop makes the function fail, as a context's end does in Go. Closing,
// cancelling, invalidating and ferry_get_path run on regardless.

ferry_handle ferry_call_new(ferry_handle target, double seconds); // negative: the agent's own timeout
int ferry_call_stop(ferry_handle call);                           // releasing it does so too

// Agents. Settings is NULL, or a JSON object with fields of Go's agent.Config,
// such as {"Backends": ["tcp"], "Timeout": "30s"}.

ferry_handle ferry_agent_new(const char *name, const char *settings);
int ferry_agent_close(ferry_handle agent); // and frees its lists and requests

// Memory. A label may be NULL.

int ferry_register(ferry_handle agent, int kind, const ferry_desc *descs, size_t n, const char *label);
int ferry_deregister(ferry_handle agent, int kind, const ferry_desc *descs, size_t n);
// Fills in desc->addr, given its len and device.
int ferry_alloc(ferry_handle agent, int kind, ferry_desc *desc, const char *label);
int ferry_free(ferry_handle agent, uint64_t addr);

// Metadata and peers

int ferry_get_metadata(ferry_handle agent, ferry_bytes *blob);
int ferry_get_partial_metadata(ferry_handle agent, int kind, const ferry_desc *descs, size_t n, ferry_bytes *blob);
int ferry_load_metadata(ferry_handle agent, const void *blob, size_t len, ferry_bytes *peer);
int ferry_invalidate_metadata(ferry_handle agent, const char *peer);
int ferry_check_metadata(ferry_handle agent, const char *peer, int kind, const ferry_desc *descs, size_t n);
// Returns the kind of the peer's regions with that label, and gives an array of ferry_desc.
int ferry_remote_list(ferry_handle agent, const char *peer, const char *label, ferry_bytes *descs);
int ferry_connect(ferry_handle agent, const char *peer);
int ferry_fence(ferry_handle agent, const char *peer);

// Discovery. Addr is the "host:port" of a peer's metadata listener, or NULL for
// the etcd that the FERRY_ETCD_ variables name.

int ferry_send_metadata(ferry_handle agent, const char *addr);
int ferry_send_partial_metadata(ferry_handle agent, int kind, const ferry_desc *descs, size_t n, const char *addr,
                                const char *label);
int ferry_fetch_metadata(ferry_handle agent, const char *peer, const char *addr, const char *label);
int ferry_withdraw_metadata(ferry_handle agent, const char *addr); // InvalidateLocalMD

// Requests. A peer of NULL or "" prepares the local side. A notif of NULL is none.

ferry_handle ferry_prepare(ferry_handle agent, const char *peer, int kind, const ferry_desc *descs, size_t n);
ferry_handle ferry_prepare_strided(ferry_handle agent, const char *peer, int kind, const ferry_run *runs, size_t n);
ferry_handle ferry_make_request(int op, ferry_handle local, const int64_t *local_indices, size_t n_local,
                                ferry_handle remote, const int64_t *remote_indices, size_t n_remote,
                                const void *notif, size_t notif_len);
ferry_handle ferry_create_request(ferry_handle agent, int op, int local_kind, const ferry_desc *local, size_t n_local,
                                  int remote_kind, const ferry_desc *remote, size_t n_remote, const char *peer,
                                  const void *notif, size_t notif_len);

enum { FERRY_WITH_NOTIF = 1, FERRY_WITH_TIMEOUT = 2, FERRY_WITH_STRICT = 4, FERRY_WITH_STREAM = 8, FERRY_WITH_EVENT = 16 };

// Changes to a request, for this posting and later ones. An event is for this posting alone, and must outlive it.
typedef struct {
  uint64_t with; // which of them apply
  const void *notif;
  size_t notif_len;
  double timeout;  // seconds
  uintptr_t after; // a cudaStream_t or a cudaEvent_t
} ferry_options;

// These three return FERRY_OK, FERRY_IN_PROGRESS, or why the request failed.
int ferry_post(ferry_handle request, const ferry_options *options); // options may be NULL
int ferry_status(ferry_handle request);
int ferry_wait(ferry_handle request, double seconds); // negative: until it ends

int ferry_cancel(ferry_handle request);
// Blocks until the request ends, unless our GPU has already been given all of its copies.
int ferry_stream_wait(ferry_handle request, uintptr_t stream);
// Returns FERRY_IN_PROGRESS, with the stream not ordered, if that takes longer.
int ferry_stream_wait_for(ferry_handle request, uintptr_t stream, double seconds);
// Frees a list, a call or a request, which it first cancels.
int ferry_release(ferry_handle handle);
// Returns FERRY_IN_PROGRESS, and does nothing, where ferry_release would cancel.
int ferry_try_release(ferry_handle handle);
// Frees the handle alone: a request in progress runs to its end. It never blocks.
void ferry_forget(ferry_handle handle);

// Times are in nanoseconds, and start is since 1970.
typedef struct { int64_t start, post, duration, bytes, descs, segments; } ferry_telemetry;
int ferry_get_telemetry(ferry_handle request, ferry_telemetry *telemetry);
// Gives {"backend", "mechanism", "reason", "fallback"} as JSON.
int ferry_get_path(ferry_handle request, ferry_bytes *json);
// Returns nanoseconds.
int64_t ferry_estimate(ferry_handle request);

// Notifications and events

int ferry_notify(ferry_handle agent, const char *peer, const void *msg, size_t len);
// Returns FERRY_IN_PROGRESS, and sends nothing, where ferry_notify would wait.
int ferry_try_notify(ferry_handle agent, const char *peer, const void *msg, size_t len);

typedef struct { const char *from, *msg; size_t len; } ferry_notif;
// Returns the number of notifications, having waited up to that long for the
// first, or for ever if negative. Unless it is 0, *notifs is an array to free with free().
// A wait fails once, with FERRY_ERR_PEER_DOWN, for each peer that dies.
int64_t ferry_get_notifs(ferry_handle agent, double seconds, ferry_notif **notifs);
// Gives [{"peer", "kind", "error", "count"}] as JSON.
int ferry_get_events(ferry_handle agent, ferry_bytes *json);

#ifdef __cplusplus
}
#endif
#endif
