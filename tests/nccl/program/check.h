/* Checks that end the process when they fail. */
#pragma once

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition, ...)                                           \
  do {                                                                  \
    if (condition) break;                                               \
    fprintf(stderr, "%s:%d: not %s: ", __FILE__, __LINE__, #condition); \
    fprintf(stderr, __VA_ARGS__);                                       \
    fputc('\n', stderr);                                                \
    _Exit(EXIT_FAILURE);                                                \
  } while (0)

#define NCCL(call)                                                                \
  do {                                                                            \
    const ncclResult_t result = (call);                                           \
    CHECK(result == ncclSuccess, "%s: %s: %s", #call, ncclGetErrorString(result), \
          ncclGetLastError(NULL));                                                \
  } while (0)

static inline void check_which_library_is_mapped(void) {
  FILE* maps = fopen("/proc/self/maps", "r");
  CHECK(maps != NULL, "no /proc");
  int lines = 0;
  for (char line[4096]; fgets(line, sizeof line, maps) != NULL;) {
    if (strstr(line, "/libnccl.so") == NULL) continue;
    CHECK(strstr(line, "/tutti/nccl/libnccl.so") != NULL, "NVIDIA's library is mapped: %s", line);
    ++lines;
  }
  CHECK(lines > 0, "no libnccl is mapped");
  fclose(maps);
}
