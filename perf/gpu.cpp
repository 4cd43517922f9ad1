#include "perf/gpu.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <stdexcept>

namespace tutti::perf {
namespace {

constexpr unsigned non_blocking_stream = 1;
constexpr int thread_local_capture = 1;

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

void Gpu::call(const char* name, auto... arguments) const {
  call_driver("cuCtxSetCurrent", context_);
  call_driver(name, arguments...);
}

Gpu::Gpu(int index) {
  int count = 0, device = 0;
  call_driver("cuInit", 0U);
  call_driver("cuDeviceGetCount", &count);
  call_driver("cuDeviceGet", &device, count > 0 ? index % count : 0);
  call_driver("cuDevicePrimaryCtxRetain", &context_, device);
  call("cuStreamCreate", &stream_, non_blocking_stream);
}

std::byte* Gpu::allocate(size_t bytes) const {
  std::byte* memory = nullptr;
  call("cuMemAlloc_v2", &memory, bytes);
  return memory;
}

void Gpu::synchronize() const { call("cuStreamSynchronize", stream_); }

void Gpu::upload(std::byte* to, std::span<const std::byte> from) const {
  if (!from.empty()) call("cuMemcpyHtoDAsync_v2", to, from.data(), from.size(), stream_);
  synchronize();
}

void Gpu::download(std::span<std::byte> to, const std::byte* from) const {
  if (!to.empty()) call("cuMemcpyDtoHAsync_v2", to.data(), from, to.size(), stream_);
  synchronize();
}

void Gpu::begin_capture() const { call("cuStreamBeginCapture_v2", stream_, thread_local_capture); }

Graph Gpu::end_capture() const {
  void* graph = nullptr;
  call("cuStreamEndCapture", stream_, &graph);
  return {{graph, [](void* its) { try_driver("cuGraphDestroy", its); }}};
}

void Gpu::instantiate(Graph& graph) const {
  void* executable = nullptr;
  call("cuGraphInstantiateWithFlags", &executable, graph.captured.get(), 0ULL);
  graph.executable.reset(executable, [](void* its) { try_driver("cuGraphExecDestroy", its); });
}

void Gpu::launch(const Graph& graph) const {
  call("cuGraphLaunch", graph.executable.get(), stream_);
}

}  // namespace tutti::perf
