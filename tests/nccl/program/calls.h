/* Makes every call with every type and operator, and compares the buffers with the reference. */
#pragma once

#include <nccl.h>

#include "device.h"

#define ARENA_BYTES (4 << 20)

typedef struct {
  int rank;
  ncclComm_t comm;
  Device device;
  char* arena; /* holds all of a call's buffers */
} Rank;

/* `ranks` are those that this thread drives. Returns the number of calls that it has checked. */
int check_all_calls(Rank* ranks, int count);
