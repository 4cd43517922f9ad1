// Runs the body of tutti's kernel on a stream's thread, with every access checked.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "tests/cuda/stand_in/state.hpp"
#include "transports/cuda_ipc/kernel.hpp"

struct CUmod_st {
  CUcontext context;
};
struct CUfunc_st : CUmod_st {
  bool loaded = false;
};

namespace tutti::stand_in {
namespace {

// A kernel looks for an abort within this many spins, so a longer spin is a real wait.
constexpr uint64_t spins_in_a_turn = 500;

// The allocations of memory that the running kernel has used last.
struct RecentAllocations {
  std::array<std::shared_ptr<Allocation>, 8> allocations;
  size_t next = 0;
  uint64_t pauses = 0;
};
thread_local RecentAllocations* recent = nullptr;

[[gnu::noinline]] Allocation& allocation_for(cuda::Address address, size_t bytes) {
  require(address % bytes == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
  for (const std::shared_ptr<Allocation>& allocation : recent->allocations) {
    if (allocation && address >= allocation->start &&
        address + bytes <= allocation->start + allocation->size &&
        !allocation->freed.load(std::memory_order_relaxed)) {
      return *allocation;
    }
  }
  return *(recent->allocations[recent->next++ % recent->allocations.size()] =
               accessible_allocation(address, bytes));
}

template <class T>
T& object_at(cuda::Address address, Allocation& allocation) {
  return *reinterpret_cast<T*>(allocation.bytes + (address - allocation.start));
}

template <class T>
T& object_at(cuda::Address address) {
  return object_at<T>(address, allocation_for(address, sizeof(T)));
}

// One block, whose threads run one after another between barriers, in changing orders.
class HostBlock {
 public:
  HostBlock(uint32_t block, uint32_t blocks, std::minstd_rand& random)
      : block_(block), blocks_(blocks), random_(random) {}

  [[nodiscard]] uint32_t block() const { return block_; }
  [[nodiscard]] uint32_t blocks() const { return blocks_; }

  void each(const auto& body) {
    const auto scramble = static_cast<int>(random_() % cuda::block_threads);
    for (int thread = 0; thread < cuda::block_threads; ++thread) body(thread ^ scramble);
  }
  bool any(const auto& question) {
    bool answer = false;
    each([&](int thread) { answer = question(thread) || answer; });
    return answer;
  }

  template <class T>
  [[gnu::noinline]] static T load(cuda::Address from) {
    Allocation& allocation = allocation_for(from, sizeof(T));
    if (!allocation.is_host() && (allocation.kind == Allocation::Kind::opened ||
                                  allocation.context != running_stream().context)) {
      allocation.header->bytes_read_by_peers.fetch_add(sizeof(T), std::memory_order_relaxed);
    }
    return object_at<T>(from, allocation);
  }
  template <class T>
  static void store(cuda::Address to, T value) {
    object_at<T>(to) = value;
  }
  static uint32_t acquire(cuda::Address from) { return std::atomic_ref(object_at<uint32_t>(from)); }
  // A release stands for the fence before it, which ThreadSanitizer would not see.
  template <class T>
  static void post(cuda::Address to, T value) {
    std::atomic_ref(object_at<T>(to)).store(value, std::memory_order_release);
  }
  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
  static uint32_t count(cuda::Address at) { return std::atomic_ref(object_at<uint32_t>(at))++; }
  static void pause() {
    if (recent->pauses > spins_in_a_turn && running_stream().context->shares_device) {
      undefined_behaviour("a kernel spins while another process waits for its turn on the GPU");
    }
    pause_work(recent->pauses++);
  }

 private:
  uint32_t block_;
  uint32_t blocks_;
  std::minstd_rand& random_;
};

// Only one block is resident at a time, which is all that CUDA promises.
void run_kernel(const cuda::Launch& launch, uint32_t blocks) {
  thread_local std::minstd_rand random;
  RecentAllocations own;
  recent = &own;
  std::vector<uint32_t> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  for (const uint32_t index : order) {
    HostBlock block(index, blocks, random);
    cuda::Shared shared;
    std::memset(&shared, 0xcd, sizeof shared);
    cuda::Kernel<HostBlock>(block, shared, launch).run();
  }
}

// Lazy loading waits for the device.
void load(CUfunc_st& function) {
  if (!function.loaded) synchronize(*function.context);
  function.loaded = true;
}

}  // namespace
}  // namespace tutti::stand_in

using namespace tutti::stand_in;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call("cuModuleLoadData", [&] {
    constexpr uint32_t fatbin_magic = 0xba55ed50;
    require(*static_cast<const uint32_t*>(image) == fatbin_magic, CUDA_ERROR_INVALID_IMAGE);
    synchronize(current());
    *module = new CUfunc_st{{&current()}};
  });
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  return call("cuModuleGetFunction", [&] {
    require(hmod->context == &current(), CUDA_ERROR_INVALID_CONTEXT);
    require(std::string_view(name) == "tutti_kernel", CUDA_ERROR_NOT_FOUND);
    *hfunc = static_cast<CUfunction>(hmod);
  });
}

CUresult cuFuncLoad(CUfunction function) {
  return call("cuFuncLoad", [&] { load(*function); });
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void** kernelParams,
                        void** extra) {
  return call("cuLaunchKernel", [&] {
    require(f->context == &current(), CUDA_ERROR_INVALID_HANDLE);
    require(gridDimX > 0 && gridDimX <= INT32_MAX && blockDimX == tutti::cuda::block_threads &&
                gridDimY * gridDimZ * blockDimY * blockDimZ == 1 && sharedMemBytes == 0 &&
                extra == nullptr,
            CUDA_ERROR_INVALID_VALUE);
    load(*f);
    submit(hStream, [launch = *static_cast<tutti::cuda::Launch*>(kernelParams[0]), gridDimX] {
      run_kernel(launch, gridDimX);
    });
  });
}
