#include <pthread.h>
#include <stdio.h>

#include "shim.h"

// Not __thread: Go's own use of that leaves a loaded library only a few bytes of it.
static pthread_key_t key;

typedef struct {
  uint32_t codes;
  char message[];
} error;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&key, free); }

__attribute__((visibility("hidden"))) void ferry_set_error(const char *message, size_t len, uint32_t codes) {
  free(pthread_getspecific(key));
  error *e = malloc(sizeof *e + len + 1);
  pthread_setspecific(key, e);
  if (!e) return;
  e->codes = codes;
  snprintf(e->message, len + 1, "%.*s", (int)len, message);
}

const char *ferry_error(void) {
  error *e = pthread_getspecific(key);
  return e ? e->message : "";
}

int ferry_error_is(int code) {
  error *e = pthread_getspecific(key);
  return e && code < 0 && code > -32 && (e->codes >> -code & 1);
}
