#include "python/core/streams.hpp"

#include <dlfcn.h>

#include "python/core/calls.hpp"

namespace tutti::python {
namespace {

template <class... Arguments>
auto driver_function(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
}

}  // namespace

// The query fails only for a default stream, which cannot be captured.
bool is_capturing(void* stream) {
  static const auto query = driver_function<void*, int*>("cuStreamIsCapturing");
  int status = 0;
  return query(stream, &status) == 0 && status != 0;
}

void synchronize_stream(void* stream) {
  static const auto synchronize = driver_function<void*>("cuStreamSynchronize");
  const int error = [&] {
    const WithoutGil without_gil;
    return synchronize(stream);
  }();
  if (error != 0) {
    fail(TUTTI_SYSTEM_ERROR, "cuStreamSynchronize gave CUDA error " + std::to_string(error));
  }
}

}  // namespace tutti::python
