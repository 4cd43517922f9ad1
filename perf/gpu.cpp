#include "perf/gpu.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <stdexcept>

namespace tutti::perf {
namespace {

constexpr unsigned non_blocking_stream = 1;
constexpr int thread_local_capture = 1;
constexpr int pci_bus = 33, pci_device = 34, pci_domain = 50;  // of CUdevice_attribute

void* load_driver() { return dlopen("libcuda.so.1", RTLD_NOW); }

void* found(void* result) {
  if (result != nullptr) return result;
  throw std::runtime_error(fmt::format("-g needs the NVIDIA driver: {}", dlerror()));
}

void* find_in_driver(const char* name) {
  static void* const driver = found(load_driver());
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

bool has_gpu_driver() { return load_driver() != nullptr; }

int count_gpus() {
  int count = 0;
  call_driver("cuInit", 0U);
  call_driver("cuDeviceGetCount", &count);
  if (count == 0) throw std::runtime_error("-g needs a GPU, and the NVIDIA driver finds none");
  return count;
}

GpuInfo describe_gpu(int ordinal) {
  if (const int count = count_gpus(); ordinal >= count) {
    throw std::runtime_error(
        fmt::format("NCCL_TESTS_DEVICE leads to GPU {}, but the last is {}", ordinal, count - 1));
  }
  int device = 0;
  std::array<char, 128> name{};
  call_driver("cuDeviceGet", &device, ordinal);
  call_driver("cuDeviceGetName", name.data(), int(name.size()), device);
  const auto hexadecimal = [&](int attribute, int digits) {
    int value = 0;
    if (try_driver("cuDeviceGetAttribute", &value, attribute, device) != 0) return std::string("?");
    return fmt::format("{:0{}x}", value, digits);
  };
  return {ordinal,
          fmt::format("{}:{}:{}", hexadecimal(pci_domain, 4), hexadecimal(pci_bus, 2),
                      hexadecimal(pci_device, 2)),
          name.data()};
}

void Gpu::call(const char* name, auto... arguments) const {
  call_driver("cuCtxSetCurrent", context_);
  call_driver(name, arguments...);
}

Gpu::Gpu(int ordinal) {
  int device = 0;
  call_driver("cuDeviceGet", &device, ordinal);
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
