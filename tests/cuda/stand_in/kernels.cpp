// Runs the bodies of tutti's kernels, a thread for each resident block, with every access checked.
#include "tests/cuda/stand_in/kernels.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "tests/cuda/stand_in/host_block.hpp"
#include "tests/cuda/stand_in/state.hpp"
#include "transports/cuda_ipc/kernel.hpp"
#include "transports/cuda_ipc/transfer_kernel.hpp"

namespace tutti::stand_in {
namespace {

constexpr uint64_t pauses_in_long_spin = 200;

std::atomic<size_t> launches_begun = 0;
std::atomic<size_t> long_spins = 0;
std::atomic<size_t> bytes_moved_on_host = 0;

// The memory policy of a block, which belongs to the block's thread while it exists.
class CheckedMemory {
 public:
  explicit CheckedMemory(std::atomic<bool>& launch_spins_long) : spins_long_(launch_spins_long) {
    own = this;
  }
  CheckedMemory(const CheckedMemory&) = delete;
  ~CheckedMemory() { own = nullptr; }

  [[gnu::noinline]] static void* locate(cuda::Address at, size_t bytes, size_t alignment,
                                        Access access) {
    require((at & (alignment - 1)) == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
    if (bytes == 0) return nullptr;
    CheckedMemory& self = *own;
    const Allocation*& hint = self.hints_[at / page_bytes % self.hints_.size()];
    if (hint == nullptr || !hint->offers(at, bytes)) hint = self.find(at, bytes);
    const Allocation& allocation = *hint;
    const bool is_host = allocation.is_host();

    if (access == Access::write || access == Access::write_pack) self.idle_pauses_ = 0;
    if (access == Access::read_pack) {
      allocation.header->bytes_read.fetch_add(bytes, std::memory_order_relaxed);
    }
    if (is_host && (access == Access::read_pack || access == Access::write_pack)) {
      bytes_moved_on_host.fetch_add(bytes, std::memory_order_relaxed);
    }
    if (!is_host && allocation.device != self.device_ && access != Access::array &&
        (access <= Access::read_pack ? self.modes_.wrong_reads : self.modes_.lost_writes)) {
      self.nowhere_ = {~uint64_t{0}, ~uint64_t{0}};
      return &self.nowhere_;
    }
    return allocation.bytes + (at - allocation.start);
  }

  // A kernel counts its spins between two looks at the host, so 64 pauses take about 1 ms. Even the
  // shortest sleep takes 50 µs, and so only some of the pauses can be sleeps.
  static void pause() {
    using namespace std::chrono_literals;
    CheckedMemory& self = *own;
    check_sticky_error(running_context());
    if (++self.pauses_ == pauses_in_long_spin + 1 && !self.spins_long_.exchange(true)) ++long_spins;
    const uint64_t idle = ++self.idle_pauses_;
    if (idle <= 8) return std::this_thread::yield();
    if (idle <= 64 && idle % 8 == 1) std::this_thread::sleep_for(20us);
    if (idle > 64 && idle % 16 == 1) std::this_thread::sleep_for(150us);
  }

 private:
  const Allocation* find(cuda::Address at, size_t bytes) {
    for (const std::shared_ptr<Allocation>& allocation : used_) {
      if (allocation->offers(at, bytes)) return allocation.get();
    }
    return used_.emplace_back(accessible_allocation(at, bytes)).get();
  }

  static inline thread_local CheckedMemory* own = nullptr;

  const int device_ = running_context().device;
  const Modes modes_ = modes();
  std::atomic<bool>& spins_long_;
  std::vector<std::shared_ptr<Allocation>> used_;
  std::array<const Allocation*, 256> hints_{};  // The last of those to be used, by page number.
  cuda::Pack nowhere_{};                        // Where an access through a faulty mapping goes.
  uint64_t pauses_ = 0;
  uint64_t idle_pauses_ = 0;  // Since the last plain store, which no wait makes.
};
using CheckedBlock = HostBlock<CheckedMemory>;

// The places for blocks on one device.
class Residency {
 public:
  void enter() {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] { return resident_ < multiprocessors * blocks_per_multiprocessor; });
    peak_ = std::max(peak_, ++resident_);
  }
  void leave() {
    const std::lock_guard lock(mutex_);
    --resident_;
    freed_.notify_one();
  }
  int peak() {
    const std::lock_guard lock(mutex_);
    return peak_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  int resident_ = 0;
  int peak_ = 0;
};
auto& residencies = *new std::array<Residency, devices>;

using BlockBody = std::function<void(CheckedBlock&)>;

// The blocks start in a changing order, and the calling thread runs the last of them.
void run_grid(const BlockBody& body, uint32_t blocks) {
  CUctx_st& context = running_context();
  Residency& residency = residencies[context.device];
  std::atomic<bool> spins_long = false;
  const auto run_block = [&](uint32_t index) {
    run_on(context, [&] {
      const CheckedMemory memory(spins_long);
      CheckedBlock block(index, blocks, next_seed());
      body(block);
    });
    residency.leave();
  };

  ++launches_begun;
  std::vector<uint32_t> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand(next_seed()));
  std::vector<std::jthread> threads;
  for (const uint32_t index : std::span(order).subspan(1)) {
    residency.enter();
    threads.emplace_back(run_block, index);
  }
  residency.enter();
  run_block(order.front());
}

template <template <class> class Kernel, class Shared, class Launch>
BlockBody bind_kernel(const void* argument) {
  return [launch = *static_cast<const Launch*>(argument)](CheckedBlock& block) {
    block.run<Kernel, Shared>(launch);
  };
}

BlockBody bind_probe(const void* argument) {
  return [launch = *static_cast<const cuda::ProbeLaunch*>(argument)](CheckedBlock&) {
    cuda::probe<CheckedBlock>(launch);
  };
}

template <BlockBody (*Bind)(const void*)>
std::function<void()> prepare_grid(const void* argument, Grid grid) {
  require(grid.rows == 1, CUDA_ERROR_INVALID_VALUE);
  return [body = Bind(argument), grid] { run_grid(body, grid.columns); };
}

}  // namespace

std::vector<KernelSource>& kernel_sources() {
  static auto& all = *new std::vector<KernelSource>{
      {"tutti_collective", cuda::block_threads,
       prepare_grid<bind_kernel<cuda::Kernel, cuda::Shared, cuda::Launch>>},
      {"tutti_transfers", cuda::block_threads,
       prepare_grid<bind_kernel<cuda::TransferKernel, cuda::TransferShared, cuda::TransferLaunch>>},
      {"tutti_try_mapping", 1, prepare_grid<bind_probe>}};
  return all;
}

}  // namespace tutti::stand_in

using namespace tutti::stand_in;

struct CUfunc_st : KernelSource {
  // Lazy loading waits for the device.
  void load() {
    if (!is_loaded) synchronize(*context);
    is_loaded = true;
  }

  CUcontext context;
  std::atomic<bool> is_loaded = false;
};

struct CUmod_st {
  // The code follows the image's header of two words, whose second is its length.
  [[nodiscard]] bool names(std::string_view kernel) const {
    const std::string_view code(reinterpret_cast<const char*>(image + 2), image[1]);
    return code.find(kernel) != code.npos;
  }

  const uint64_t* image;
  std::deque<CUfunc_st> functions;
};

size_t stand_in_launches() { return launches_begun; }
size_t stand_in_long_spins() { return long_spins; }
size_t stand_in_bytes_moved_on_host() { return bytes_moved_on_host; }
size_t stand_in_peak_resident_blocks(int device) { return residencies.at(device).peak(); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call("cuModuleLoadData", [&] {
    constexpr uint32_t fatbin_magic = 0xba55ed50;
    require(*static_cast<const uint32_t*>(image) == fatbin_magic, CUDA_ERROR_INVALID_IMAGE);
    unsafe_call();
    CUcontext context = &current();
    synchronize(*context);
    // As in the driver, a module lives as long as its context, even if its handle is dropped.
    static auto& modules = *new std::deque<CUmod_st>;
    const std::lock_guard lock(state().mutex);
    *module = &modules.emplace_back(static_cast<const uint64_t*>(image));
    for (const KernelSource& source : kernel_sources())
      (*module)->functions.emplace_back(source, context);
  });
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  return call("cuModuleGetFunction", [&] {
    const auto found = std::ranges::find(hmod->functions, std::string_view(name), &CUfunc_st::name);
    require(found != hmod->functions.end(), CUDA_ERROR_NOT_FOUND);
    require(!found->checks_image || hmod->names(name), CUDA_ERROR_NOT_FOUND);
    require(found->context == &current(), CUDA_ERROR_INVALID_CONTEXT);
    if (modes().old_driver) found->load();
    *hfunc = &*found;
  });
}

CUresult cuFuncLoad(CUfunction function) {
  return call("cuFuncLoad", [&] { function->load(); });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* numBlocks, CUfunction func, int blockSize,
                                                     size_t dynamicSMemSize) {
  return call("cuOccupancyMaxActiveBlocksPerMultiprocessor", [&] {
    require(func->context == &current(), CUDA_ERROR_INVALID_CONTEXT);
    require(unsigned(blockSize) == func->threads && dynamicSMemSize == 0, CUDA_ERROR_INVALID_VALUE);
    *numBlocks = blocks_per_multiprocessor;
  });
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void** kernelParams,
                        void** extra) {
  return call("cuLaunchKernel", [&] {
    require(f->context == &current(), CUDA_ERROR_INVALID_HANDLE);
    require(gridDimX > 0 && gridDimX <= INT32_MAX && blockDimX == f->threads && gridDimY > 0 &&
                gridDimY <= 65535 && gridDimZ * blockDimY * blockDimZ == 1 && sharedMemBytes == 0 &&
                extra == nullptr,
            CUDA_ERROR_INVALID_VALUE);
    f->load();
    submit(hStream, f->prepare(kernelParams[0], {gridDimX, gridDimY}));
  });
}
