/* A preload takes the place of any library with its SONAME, but not of one that is asked for by its
 * path, as PyTorch asks for the NCCL of its wheel. So this dlopen stands before the C library's,
 * and answers every request for NCCL with this library. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */
#include <dlfcn.h>
#include <string.h>

/* The C library searches the RUNPATH of the object that its return address lies in. The last call
 * must therefore be a jump, so this file is always optimised, and never instrumented. */
__attribute__((visibility("default"))) void* dlopen(const char* file, int mode) {
  static const char prefix[] = "libnccl.so";
  if (file != NULL && strncmp(basename(file), prefix, sizeof prefix - 1) == 0)
    file = "libnccl.so.2";
  void* (*const next)(const char*, int) = (void* (*)(const char*, int))dlsym(RTLD_NEXT, "dlopen");
  return next(file, mode);
}
