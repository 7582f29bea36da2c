// For each NVML function F, in_F(lib, ...) calls it in a library from
// ferry_nvml_load. One that the library lacks gives NVML_ERROR_FUNCTION_NOT_FOUND.
#include <stddef.h>

#include "abi.h"

#define X(name, value) name = value,
enum { FERRY_NVML_CONSTANTS(X) };
#undef X

#define AFTER_LIB(...) (void *lib, ##__VA_ARGS__)
#define X(name, params, args) int in_##name AFTER_LIB params;
FERRY_NVML_FUNCTIONS(X)
#undef X

// Loads the library for good. On failure it returns NULL and explains in why.
void *ferry_nvml_load(const char *name, char *why, size_t n);
