// Helpers for ranks with buffers on a GPU. They use CUDA's driver API, so they work on the stand-in
// and on the real driver alike.
#pragma once

#include <dlfcn.h>

#include "tests/cuda/stand_in/stand_in.hpp"
#include "tests/support/trial.hpp"

#define RANK_CUDA(call) ::tutti::testing::check_cuda({__FILE__, __LINE__, #call}, call)
// One of the stand-in's control functions, or null with the real driver.
#define STAND_IN(name) \
  reinterpret_cast<decltype(&stand_in_##name)>(dlsym(RTLD_DEFAULT, "stand_in_" #name))

namespace tutti::testing {

void check_cuda(const CheckSite& site, CUresult result);

// Whether the driver is the stand-in. If not, it says that the test is skipped, and why.
bool has_stand_in();

// How a job's ranks are placed on processes and GPUs. If there are fewer GPUs than ranks, some
// ranks share a GPU even without `one_gpu`.
struct Arrangement {
  const char* name;
  bool threads;
  bool one_gpu;
};
inline constexpr Arrangement processes_apart{"processes, a GPU each", false, false};
inline constexpr Arrangement processes_together{"processes on one GPU", false, true};
inline constexpr Arrangement threads_apart{"threads, a GPU each", true, false};
inline constexpr Arrangement threads_together{"threads on one GPU", true, true};
inline constexpr std::array arrangements{processes_apart, processes_together, threads_apart,
                                         threads_together};

// A thread's current device, a stream on it, and one allocation from which buffers are cut. Nothing
// is freed, since that would wait for the kernels of other threads, which may wait for this one.
class OnGpu {
 public:
  explicit OnGpu(int device, size_t pool_bytes = 32 << 20);
  OnGpu(const Rank& me, const Arrangement& arrangement)
      : OnGpu(arrangement.one_gpu ? 0 : me.rank) {}

  tutti_options options() const {
    return {.struct_size = sizeof(tutti_options), .stream = stream, .memory = TUTTI_MEMORY_CUDA};
  }
  CUstream new_stream() const;
  void synchronize() const { RANK_CUDA(cuStreamSynchronize(stream)); }

  // A copy on the GPU, with the same alignment.
  std::byte* upload(std::span<const std::byte> bytes);
  void download(std::span<std::byte> bytes, const void* from) const;
  template <class T>
  T* upload(const std::vector<T>& values) {
    return reinterpret_cast<T*>(upload(std::as_bytes(std::span(values))));
  }
  template <class T>
  std::vector<T> download(const T* from, size_t count) const {
    std::vector<T> values(count);
    download(std::as_writable_bytes(std::span(values)), from);
    return values;
  }
  // Lets later buffers take the place of all earlier ones.
  void reuse_pool() { used_ = 0; }

  CUcontext context = nullptr;
  CUstream stream = nullptr;
  std::span<std::byte> pool;

 private:
  size_t used_ = 0;
};

// Blocks all later work on a stream until open() is called.
class Gate {
 public:
  explicit Gate(CUstream stream);
  void open() const;

 private:
  uint32_t* word_ = nullptr;
};

// The work that `body` puts on the stream, as a graph.
class Graph {
 public:
  Graph(CUstream stream, const std::function<void()>& body);
  Graph(const Graph&) = delete;
  ~Graph() { cuGraphExecDestroy(instance_); }

  void launch(CUstream stream) const { RANK_CUDA(cuGraphLaunch(instance_, stream)); }

 private:
  CUgraphExec instance_ = nullptr;
};

// A trial whose buffers, with their guards, are copied to the GPU and back.
class GpuTrial {
 public:
  GpuTrial(OnGpu& gpu, tutti_comm* comm, const Call& call, const Placement& placement = {});

  tutti_status post(tutti_work** work = nullptr) const { return post(work, gpu_.options()); }
  tutti_status post(tutti_work** work, const tutti_options& options) const;
  // Both checks wait for the stream first.
  void verify(std::span<const int32_t> active = {}) const { fetch().verify(active); }
  void verify_surroundings() const { fetch().verify_surroundings(); }

  // Checks that a failed call has set every bit of its outputs, but for the rank's own block.
  void verify_poisoned() const { fetch().verify_poisoned(); }
  // Gives the buffers on the GPU their first contents again.
  void restore() const;

 private:
  const Trial& fetch() const;

  OnGpu& gpu_;
  Trial trial_;
  std::vector<std::byte*> copies_;
  std::vector<Bytes> originals_;
};

// Makes a call with no handle, and verifies it.
void check(const Rank& me, OnGpu& gpu, const Call& call, const Placement& placement = {});
// Makes the calls on `comm`, plain and then twice from one graph, and verifies each run.
void check_with_replays(const Rank& me, OnGpu& gpu, tutti_comm* comm,
                        const std::vector<Call>& calls);

// Each of the operations once. Its type, operator, root and size follow from the seed.
std::vector<Call> every_operation(uint64_t seed, int size, size_t most_bytes);

}  // namespace tutti::testing
