#include <stdint.h>

// Each side raises its own count before it reads the other's, and a fork gives
// way. A run of forks therefore stalls the holder for only one of them.
extern int32_t ferry_fork_holds, ferry_forks;

void ferry_watch_forks(void);
// Has children close fd while it is that inode. Two calls must not run at once.
void ferry_close_on_fork(int fd, uint64_t dev, uint64_t ino);
