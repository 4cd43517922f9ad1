#include "compat/nccl/driver.hpp"

#include <array>
#include <atomic>
#include <vector>

#include "compat/nccl/abi.hpp"
#include "compat/nccl/errors.hpp"

namespace tutti::nccl {
namespace {

// From cuda.h.
constexpr int attribute_memory_type = 2;
constexpr int attribute_device = 9;
constexpr int capture_mode_relaxed = 2;
constexpr unsigned stream_non_blocking = 1;
constexpr unsigned event_without_timing = 2;

struct Driver {
  template <class... Parameters>
  struct Function {
    int try_call(Parameters... arguments) const { return address(arguments...); }
    void operator()(Parameters... arguments) const {
      if (const int error = address(arguments...); error != 0)
        throw Error(ncclUnhandledCudaError, fmt::format("{} gave CUDA error {}", name, error));
    }

    const char* name;
    int (*address)(Parameters...) = reinterpret_cast<int (*)(Parameters...)>(dlsym(library(),
                                                                                   name));
  };

  static void* library() {
    static void* const loaded = load_library("libcuda.so.1");
    return loaded;
  }

  // Null if there is no driver or no GPU. It is never destroyed, since calls may follow `main`.
  static Driver* start() {
    if (library() == nullptr || Function<unsigned>{"cuInit"}.try_call(0) != 0) return nullptr;
    int count = 0;
    Function<int*>{"cuDeviceGetCount"}(&count);
    return count > 0 ? new Driver{std::vector<std::atomic<void*>>(count)} : nullptr;
  }

  std::vector<std::atomic<void*>> contexts;  // Each device's primary one, once it has been needed.
  Function<int*, int> device_at{"cuDeviceGet"};
  Function<int*> device_of_context{"cuCtxGetDevice"};
  Function<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<void*> push_context{"cuCtxPushCurrent_v2"};
  Function<void**> pop_context{"cuCtxPopCurrent_v2"};
  Function<unsigned, int*, void**, const void*> query_pointer{"cuPointerGetAttributes"};
  Function<void**, size_t> allocate{"cuMemAlloc_v2"};
  Function<void*> free{"cuMemFree_v2"};
  Function<void**, unsigned> create_stream{"cuStreamCreate"};
  Function<void*> destroy_stream{"cuStreamDestroy_v2"};
  Function<void*, int*> query_capture{"cuStreamIsCapturing"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*> destroy_event{"cuEventDestroy_v2"};
  Function<void*, void*> record_event{"cuEventRecord"};
  Function<void*, void*, unsigned> wait_for_event{"cuStreamWaitEvent"};
};

Driver* driver() {
  static Driver* const started = Driver::start();
  return started;
}

// This form of the query gives no error for a pointer that CUDA does not know.
int attribute_of(const void* buffer, int attribute) {
  int value = 0;
  void* place = &value;
  driver()->query_pointer(1, &attribute, &place, buffer);
  return value;
}

}  // namespace

bool has_gpu() { return driver() != nullptr; }

tutti_memory memory_of(const void* buffer) {
  return has_gpu() && attribute_of(buffer, attribute_memory_type) != 0 ? TUTTI_MEMORY_CUDA
                                                                       : TUTTI_MEMORY_HOST;
}

bool is_capturing(cudaStream_t stream) {
  int status = 0;
  return stream != nullptr && has_gpu() && driver()->query_capture.try_call(stream, &status) == 0 &&
         status != 0;
}

int device_count() { return has_gpu() ? int(driver()->contexts.size()) : 0; }

std::optional<int> current_device() {
  int current = 0;
  if (!has_gpu() || driver()->device_of_context.try_call(&current) != 0) return std::nullopt;
  for (int ordinal = 0, device = 0;; ++ordinal) {
    driver()->device_at(&device, ordinal);
    if (device == current) return ordinal;
  }
}

void* allocate_on_device(size_t bytes) {
  const DeviceScope scope(current_device().value_or(0));
  void* memory = nullptr;
  driver()->allocate(&memory, bytes);
  return memory;
}

void free_on_device(void* memory) {
  const DeviceScope scope(attribute_of(memory, attribute_device));
  driver()->free(memory);
}

DeviceScope::DeviceScope(int device) : capture_mode_(capture_mode_relaxed) {
  std::atomic<void*>& kept = driver()->contexts.at(device);
  void* context = kept;
  if (context == nullptr) {
    driver()->device_at(&device, device);
    driver()->retain_context(&context, device);
    kept = context;
  }
  driver()->push_context(context);
  driver()->exchange_capture_mode.try_call(&capture_mode_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has started the driver.
DeviceScope::~DeviceScope() {
  driver()->exchange_capture_mode.try_call(&capture_mode_);
  void* popped = nullptr;
  driver()->pop_context.try_call(&popped);
}

SideStream::SideStream() {
  driver()->create_stream(&stream_, stream_non_blocking);
  driver()->create_event(&event_, event_without_timing);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has started the driver.
SideStream::~SideStream() {
  driver()->destroy_event.try_call(event_);
  driver()->destroy_stream.try_call(stream_);
}

// A wait is for the event as it was last recorded, so one event serves every use.
void SideStream::order(cudaStream_t earlier, cudaStream_t later) const {
  driver()->record_event(event_, earlier);
  driver()->wait_for_event(later, event_, 0);
}

}  // namespace tutti::nccl
