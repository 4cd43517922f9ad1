#include "device.h"

#include <dlfcn.h>
#include <string.h>

#include "check.h"

/* <cuda.h> renames many functions with macros, which the second step expands. */
#define QUOTED(name) #name
#define CUDA(name, ...)                                                                      \
  do {                                                                                       \
    const CUresult result = ((__typeof__(&(name)))dlsym(driver, QUOTED(name)))(__VA_ARGS__); \
    CHECK(result == CUDA_SUCCESS, "%s gave %d", #name, result);                              \
  } while (0)

static void* driver;

void load_driver(void) {
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(driver != NULL, "%s", dlerror());
}

int has_driver(void) { return driver != NULL; }

Device open_device(int rank) {
  Device device = {0};
  if (!driver) return device;
  int count = 0;
  CUdevice handle = 0;
  CUDA(cuInit, 0);
  CUDA(cuDeviceGetCount, &count);
  device.ordinal = rank % count;
  CUDA(cuDeviceGet, &handle, device.ordinal);
  CUDA(cuDevicePrimaryCtxRetain, &device.context, handle);
  select_device(&device);
  CUDA(cuStreamCreate, &device.stream, CU_STREAM_NON_BLOCKING);
  return device;
}

void select_device(const Device* device) {
  if (driver) CUDA(cuCtxSetCurrent, device->context);
}

void* allocate(const Device* device, size_t bytes) {
  if (!driver) return malloc(bytes);
  CUdeviceptr start = 0;
  select_device(device);
  CUDA(cuMemAlloc, &start, bytes);
  return (void*)start;
}

void upload(const Device* device, void* to, const void* from, size_t bytes) {
  if (!driver) {
    memcpy(to, from, bytes);
    return;
  }
  select_device(device);
  CUDA(cuMemcpyHtoDAsync, (CUdeviceptr)to, from, bytes, device->stream);
  CUDA(cuStreamSynchronize, device->stream);
}

void download(const Device* device, void* to, const void* from, size_t bytes) {
  if (!driver) {
    memcpy(to, from, bytes);
    return;
  }
  select_device(device);
  CUDA(cuStreamSynchronize, device->stream);
  CUDA(cuMemcpyDtoHAsync, to, (CUdeviceptr)from, bytes, device->stream);
  CUDA(cuStreamSynchronize, device->stream);
}

void begin_capture(const Device* device) {
  select_device(device);
  CUDA(cuStreamBeginCapture, device->stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

void end_capture(Device* device) {
  CUgraph graph = NULL;
  select_device(device);
  CUDA(cuStreamEndCapture, device->stream, &graph);
  if (device->graph) CUDA(cuGraphExecDestroy, device->graph);
  CUDA(cuGraphInstantiate, &device->graph, graph, 0);
  CUDA(cuGraphDestroy, graph);
}

void launch_graph(const Device* device) {
  select_device(device);
  CUDA(cuGraphLaunch, device->graph, device->stream);
}
