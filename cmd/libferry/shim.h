// Names for the const types in ferry.h, so that the compiler checks Go's exports against it.
#include <stdlib.h>
#include "ferry.h"

typedef const char text;
typedef const void *data;
typedef const ferry_desc const_desc;
typedef const ferry_run const_run;
typedef const int64_t indices;
typedef const ferry_options options;

extern char **environ;

// Sets the calling thread's error. Bit i of codes stands for the result -i.
void ferry_set_error(const char *message, size_t len, uint32_t codes);

// Go cannot call a function pointer itself.
void ferry_call_back(ferry_log_callback callback, uintptr_t arg, int level, const char *line);
