/* Where the program's buffers lie: on a GPU once load_driver() has been called, and otherwise in
 * host memory, where there are no graphs and the other functions need no driver. */
#pragma once

#include <cuda.h>

typedef struct {
  int ordinal;
  CUcontext context;
  CUstream stream;
  CUgraphExec graph; /* of the latest capture */
} Device;

void load_driver(void);
int has_driver(void);

/* Ranks share GPUs if there are too few. The device becomes the current one. */
Device open_device(int rank);
void select_device(const Device* device);
void* allocate(const Device* device, size_t bytes);
/* Both copy in the stream's order, and wait for the stream. */
void upload(const Device* device, void* to, const void* from, size_t bytes);
void download(const Device* device, void* to, const void* from, size_t bytes);

void begin_capture(const Device* device);
void end_capture(Device* device);
void launch_graph(const Device* device);
