// The C ABI of libtutti_fused.
#include <mutex>
#include <tutti/failure.hpp>

#include "fused/cpu/cpu.hpp"
#include "fused/cuda/module.hpp"

using namespace tutti;
using namespace tutti::fused;

struct tutti_fused {
  tutti_fused(tutti_comm* parent, const tutti_config* config)
      : tile_comm(parent, config), cpu(make_cpu(tile_comm)) {}

  Backend& backend_for(tutti_memory memory) {
    if (memory == TUTTI_MEMORY_HOST) return *cpu;
    if (!gpu) gpu = cuda::load_module().make_backend(tile_comm);
    return *gpu;
  }

  TileComm tile_comm;
  std::unique_ptr<Backend> cpu, gpu;
  std::mutex mutex;  // Calls share the scratch memory, so they take turns.
};

namespace {

Error as_error(const std::exception& failure) {
  if (const auto* error = dynamic_cast<const Error*>(&failure)) return *error;
  if (const auto* from_driver = dynamic_cast<const Failure*>(&failure)) {
    return {from_driver->status(), from_driver->what()};
  }
  const bool lacks_memory = dynamic_cast<const std::bad_alloc*>(&failure) != nullptr;
  return {TUTTI_SYSTEM_ERROR, lacks_memory ? "out of memory" : failure.what()};
}

template <class Body>
tutti_status guarded(const Body& body) {
  try {
    body();
    return TUTTI_OK;
  } catch (const std::exception& failure) {
    const Error error = as_error(failure);
    tutti_set_last_failure(error.what(), error.rank(), error.is_earlier());
    return error.status();
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw Error(TUTTI_INVALID_ARGUMENT, std::string(name) + " is null");
  return *pointer;
}

}  // namespace

tutti_status tutti_fused_create(tutti_comm* comm, const tutti_config* config, tutti_fused** fused) {
  return guarded([&] {
    required(fused, "fused") = nullptr;
    *fused = new tutti_fused(comm, config);
  });
}

tutti_status tutti_fused_status(tutti_fused* fused) {
  return guarded([&] {
    TileComm& tile_comm = required(fused, "fused").tile_comm;
    try {
      tile_comm.comm().check();
    } catch (const Error& failure) {
      throw tile_comm.fail(failure);
    }
  });
}

tutti_status tutti_fused_destroy(tutti_fused* fused) {
  if (fused == nullptr) return TUTTI_OK;
  return guarded([&] { std::unique_ptr<tutti_fused>(fused)->tile_comm.close(); });
}

tutti_status tutti_weights_create(const tutti_matmul* matmul, const tutti_options* options,
                                  tutti_weights** weights) {
  return guarded([&] {
    required(weights, "weights") = nullptr;
    const Matrix b = check_b(matmul);
    const tutti_options checked = check_options(options);
    const bool on_host = checked.memory == TUTTI_MEMORY_HOST;
    *weights =
        (on_host ? make_cpu_weights(b) : cuda::load_module().make_weights(b, checked)).release();
  });
}

tutti_status tutti_weights_destroy(tutti_weights* weights) {
  delete weights;
  return TUTTI_OK;
}

tutti_status tutti_matmul_reduce_scatter(tutti_fused* fused, const tutti_matmul* matmul,
                                         const tutti_options* options) {
  return guarded([&] {
    const Comm& comm = required(fused, "fused").tile_comm.comm();
    const Problem problem = check_problem(matmul, options, comm.rank(), comm.size());
    const std::lock_guard lock(fused->mutex);
    Backend& backend = fused->backend_for(problem.options.memory);
    backend.validate(problem);
    try {
      backend.run(problem);
    } catch (const std::exception& failure) {
      throw fused->tile_comm.fail(as_error(failure));
    }
  });
}
