// The kernel for a GPU: the body of kernel.hpp, on a block of real threads.
#include "transports/cuda_ipc/kernel.hpp"

namespace tutti::cuda {
namespace {

struct Block {
  static TUTTI_INLINE uint32_t block() { return blockIdx.x; }
  static TUTTI_INLINE uint32_t blocks() { return gridDim.x; }

  // A barrier orders the accesses of a block's threads, so one thread's fence or acquiring load
  // serves them all.
  template <class Body>
  static TUTTI_INLINE void each(const Body& body) {
    body(static_cast<int>(threadIdx.x));
    __syncthreads();
  }
  template <class Question>
  static TUTTI_INLINE bool any(const Question& question) {
    return __syncthreads_or(question(static_cast<int>(threadIdx.x))) != 0;
  }

  // A pack moves in one instruction, which the compiler does not promise for a struct.
  template <class T>
  static TUTTI_INLINE T load(Address from) {
    if constexpr (std::is_same_v<T, Pack>) {
      Pack pack;
      asm volatile("ld.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(pack.low), "=l"(pack.high)
                   : "l"(from)
                   : "memory");
      return pack;
    } else {
      return *reinterpret_cast<const T*>(from);
    }
  }
  template <class T>
  static TUTTI_INLINE void store(Address to, T value) {
    *reinterpret_cast<T*>(to) = value;
  }
  static TUTTI_INLINE void store(Address to, Pack pack) {
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(pack.low), "l"(pack.high)
                 : "memory");
  }

  // Only loads and stores go to another device or to the host. PCIe may have no atomics.
  static TUTTI_INLINE uint32_t acquire(Address from) {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
  }
  static TUTTI_INLINE void post(Address to, uint32_t value) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
  }
  static TUTTI_INLINE void post(Address to, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
  }
  static TUTTI_INLINE void fence() { __threadfence_system(); }
  static TUTTI_INLINE uint32_t count(Address at) {
    return atomicAdd(reinterpret_cast<unsigned*>(at), 1U);
  }
  static TUTTI_INLINE void pause() {}
};

}  // namespace

// Two blocks fit a multiprocessor, which keeps enough loads under way to fill the memory bus.
extern "C" __global__ void __launch_bounds__(block_threads, 2)
    tutti_kernel(const __grid_constant__ Launch launch) {
  __shared__ Shared shared;
  Block block;
  Kernel<Block>(block, shared, launch).run();
}

}  // namespace tutti::cuda
