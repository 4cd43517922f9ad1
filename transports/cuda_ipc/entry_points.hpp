// The functions of CUDA's driver that tutti calls. They come from cuGetProcAddress, each in a named
// version, so a module that was built with a new toolkit loads on any driver from CUDA 12.0 on.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

// clang-format off
#define TUTTI_CUDA_FUNCTIONS(F)                                                                    \
  F(cuInit, 2000) F(cuGetErrorName, 6000) F(cuGetErrorString, 6000)                                \
  F(cuDeviceGet, 2000) F(cuDeviceGetCount, 2000) F(cuDeviceGetName, 2000)                          \
  F(cuDeviceGetUuid, 11040) F(cuDeviceGetAttribute, 2000) F(cuDevicePrimaryCtxRetain, 7000)        \
  F(cuCtxPushCurrent, 4000) F(cuCtxPopCurrent, 4000) F(cuCtxGetDevice, 2000)                       \
  F(cuModuleLoadData, 2000) F(cuModuleGetFunction, 2000) F(cuLaunchKernel, 4000)                   \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050)                                             \
  F(cuMemAlloc, 3020) F(cuMemFree, 3020) F(cuMemHostAlloc, 2020) F(cuMemFreeHost, 2000)            \
  F(cuMemPoolCreate, 11020) F(cuMemPoolSetAccess, 11020) F(cuMemAllocFromPoolAsync, 11020)         \
  F(cuMemFreeAsync, 11020) F(cuMemsetD32Async, 3020) F(cuMemcpyAsync, 4000)                        \
  F(cuPointerGetAttributes, 7000) F(cuMemGetHandleForAddressRange, 11070)                          \
  F(cuIpcGetMemHandle, 4010) F(cuIpcOpenMemHandle, 11000) F(cuIpcCloseMemHandle, 4010)             \
  F(cuStreamCreate, 2000) F(cuStreamDestroy, 4000) F(cuStreamQuery, 2000)                          \
  F(cuStreamSynchronize, 2000) F(cuStreamGetCtx, 9020) F(cuStreamGetId, 12000)                     \
  F(cuStreamGetFlags, 5050) F(cuStreamWaitEvent, 3020) F(cuStreamWaitValue32, 11070)               \
  F(cuStreamWriteValue32, 11070) F(cuStreamGetCaptureInfo, 11030)                                  \
  F(cuStreamUpdateCaptureDependencies, 11030) F(cuThreadExchangeStreamCaptureMode, 10010)          \
  F(cuEventCreate, 2000) F(cuEventDestroy, 4000) F(cuEventRecord, 2000) F(cuEventQuery, 2000)      \
  F(cuGraphAddHostNode, 10000) F(cuGraphAddEventRecordNode, 11010)                                 \
  F(cuGraphAddEventWaitNode, 11010) F(cuGraphAddDependencies, 10000)                               \
  F(cuGraphRemoveDependencies, 10000) F(cuUserObjectCreate, 11030)                                 \
  F(cuGraphRetainUserObject, 11030)                                                                \
  F(cuFuncLoad, 12040)
// clang-format on

namespace tutti::cuda {

template <class Function>
Function entry_point(const char* name, int version) {
  void* address = nullptr;
  const CUresult result =
      cuGetProcAddress(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return result == CUDA_SUCCESS ? reinterpret_cast<Function>(address) : nullptr;
}

// A function that the driver lacks is null. Only cuFuncLoad is newer than CUDA 12.0.
struct EntryPoints {
#define TUTTI_CUDA_MEMBER(name, version) \
  PFN_##name##_v##version name = entry_point<PFN_##name##_v##version>(#name, version);
  TUTTI_CUDA_FUNCTIONS(TUTTI_CUDA_MEMBER)
#undef TUTTI_CUDA_MEMBER
};

inline const EntryPoints& api() {
  static const EntryPoints found;
  return found;
}

}  // namespace tutti::cuda
