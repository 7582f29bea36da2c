//go:build cgo

#include "shim.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int32_t ferry_fork_holds, ferry_forks;

// The marked inodes, by descriptor.
static struct inode { uint64_t dev, ino; } *_Atomic table;
static _Atomic size_t size;

void ferry_close_on_fork(int fd, uint64_t dev, uint64_t ino) {
  if ((size_t)fd >= size) {
    size_t n = 2 * (size_t)fd + 64;
    struct inode *old = table, *grown = calloc(n, sizeof *grown);
    if (!grown) return;
    if (old) memcpy(grown, old, size * sizeof *old);
    table = grown;
    size = n;
    free(old);
  }
  table[fd] = (struct inode){dev, ino};
}

static void count_fork(int n) { __atomic_add_fetch(&ferry_forks, n, __ATOMIC_SEQ_CST); }

// It gives up after a second or two, since a signal handler may fork on the holder's own thread.
static void before(void) {
  int saved = errno;
  count_fork(1);
  for (int i = 0; i < 10000 && __atomic_load_n(&ferry_fork_holds, __ATOMIC_SEQ_CST); i++) {
    count_fork(-1);
    usleep(100);
    count_fork(1);
  }
  errno = saved;
}

static void in_parent(void) { count_fork(-1); }

static void in_child(void) {
  int saved = errno;
  struct stat now;
  for (size_t fd = 0; fd < size; fd++)
    if (table[fd].ino && !fstat(fd, &now) && now.st_dev == table[fd].dev && now.st_ino == table[fd].ino) close(fd);
  size = ferry_fork_holds = ferry_forks = 0;
  errno = saved;
}

void ferry_watch_forks(void) { pthread_atfork(before, in_parent, in_child); }
