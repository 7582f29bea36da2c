#include "shim.h"

__attribute__((visibility("hidden"))) void ferry_call_back(ferry_log_callback callback, uintptr_t arg, int level, const char *line) {
  callback(arg, level, line);
}
