// One transfer through ferry's C interface, from making the request to releasing it.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "ferry.h"

static int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000 + t.tv_nsec;
}

int64_t once(int64_t op, ferry_handle local, const int64_t *ours, ferry_handle remote, const int64_t *theirs, size_t n) {
  int64_t start = now();
  ferry_handle request = ferry_make_request(op, local, ours, n, remote, theirs, n, NULL, 0);
  int state = ferry_post(request, NULL);
  if (state == FERRY_IN_PROGRESS) state = ferry_wait(request, -1);
  if (state || ferry_release(request)) fprintf(stderr, "%s\n", ferry_error()), exit(1);
  return now() - start;
}
