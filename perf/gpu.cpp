#include "perf/gpu.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <stdexcept>

namespace tutti::perf {
namespace {

constexpr unsigned non_blocking_stream = 1;

void* found(void* result) {
  if (result != nullptr) return result;
  throw std::runtime_error(fmt::format("-g needs the NVIDIA driver: {}", dlerror()));
}

void* find_in_driver(const char* name) {
  static void* const driver = found(dlopen("libcuda.so.1", RTLD_NOW));
  return found(dlsym(driver, name));
}

// The arguments must have the types that <cuda.h> gives them, or pointers for its handles.
template <class... Arguments>
int try_driver(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(find_in_driver(name))(arguments...);
}

void call_driver(const char* name, auto... arguments) {
  const int result = try_driver(name, arguments...);
  if (result == 0) return;
  const char* text = nullptr;
  try_driver("cuGetErrorString", result, &text);
  throw std::runtime_error(
      fmt::format("{} gave CUDA error {}: {}", name, result, text != nullptr ? text : "unknown"));
}

}  // namespace

Gpu::Gpu(int index) {
  int count = 0, device = 0;
  void* context = nullptr;
  call_driver("cuInit", 0U);
  call_driver("cuDeviceGetCount", &count);
  call_driver("cuDeviceGet", &device, count > 0 ? index % count : 0);
  call_driver("cuDevicePrimaryCtxRetain", &context, device);
  call_driver("cuCtxSetCurrent", context);
  call_driver("cuStreamCreate", &stream_, non_blocking_stream);
}

std::byte* Gpu::allocate(size_t bytes) const {
  std::byte* memory = nullptr;
  call_driver("cuMemAlloc_v2", &memory, bytes);
  return memory;
}

void Gpu::synchronize() const { call_driver("cuStreamSynchronize", stream_); }

void Gpu::upload(std::byte* to, std::span<const std::byte> from) const {
  if (!from.empty()) call_driver("cuMemcpyHtoDAsync_v2", to, from.data(), from.size(), stream_);
  synchronize();
}

void Gpu::download(std::span<std::byte> to, const std::byte* from) const {
  if (!to.empty()) call_driver("cuMemcpyDtoHAsync_v2", to.data(), from, to.size(), stream_);
  synchronize();
}

}  // namespace tutti::perf
