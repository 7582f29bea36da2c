//go:build cgo

#include "shim.h"

#include <dlfcn.h>
#include <stdio.h>

#define X(name, params, args)                          \
  int in_##name AFTER_LIB params {                     \
    int(*f) params = dlsym(lib, #name);                \
    return f ? f args : NVML_ERROR_FUNCTION_NOT_FOUND; \
  }
FERRY_NVML_FUNCTIONS(X)
#undef X

void *ferry_nvml_load(const char *name, char *why, size_t n) {
  void *lib = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
  if (!lib) snprintf(why, n, "%s", dlerror());
  return lib;
}
