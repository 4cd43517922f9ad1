// The kernels for a GPU: their bodies, on a block of real threads.
#include "transports/cuda_ipc/kernel.hpp"
#include "transports/cuda_ipc/transfer_kernel.hpp"

namespace tutti::cuda {
namespace {

struct ThreadBlock {
  static TUTTI_INLINE uint32_t block() { return blockIdx.x; }
  static TUTTI_INLINE uint32_t blocks() { return gridDim.x; }

  // A barrier orders the accesses of a block's threads, so one thread's fence or acquiring load
  // serves them all.
  template <class Body>
  static TUTTI_INLINE void each(const Body& body) {
    each_alone(body);
    __syncthreads();
  }
  template <class Body>
  static TUTTI_INLINE void each_alone(const Body& body) {
    body(static_cast<int>(threadIdx.x));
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
  template <class T>
  static TUTTI_INLINE T* array(Address start, size_t /*count*/) {
    return reinterpret_cast<T*>(start);
  }

  // Only loads and stores go to another device or to the host. PCIe may have no atomics. In PTX a
  // volatile access is a relaxed one at the scope of the system.
  template <class T>
  static TUTTI_INLINE T peek(Address from) {
    return *reinterpret_cast<const volatile T*>(from);
  }
  static TUTTI_INLINE Pack peek_pack(Address from) {
    Pack pack;
    asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pack.low), "=l"(pack.high)
                 : "l"(from)
                 : "memory");
    return pack;
  }
  static TUTTI_INLINE uint32_t acquire(Address from) {
    uint32_t value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
  }
  template <class T>
  static TUTTI_INLINE void post(Address to, T value) {
    *reinterpret_cast<volatile T*>(to) = value;
  }
  static TUTTI_INLINE void post(Address to, Pack pack) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(pack.low),
                 "l"(pack.high)
                 : "memory");
  }
  static TUTTI_INLINE void fence() { __threadfence_system(); }
  static TUTTI_INLINE void fence_device() { __threadfence(); }
  static TUTTI_INLINE uint32_t add(Address at, uint32_t value) {
    return atomicAdd(reinterpret_cast<unsigned*>(at), value);
  }
  static TUTTI_INLINE void pause() {}
};

}  // namespace

// Two blocks fit a multiprocessor, which keeps enough loads under way to fill the memory bus.
extern "C" __global__ void __launch_bounds__(block_threads, 2)
    tutti_collective(const __grid_constant__ Launch launch) {
  __shared__ alignas(Shared) char shared[sizeof(Shared)];
  ThreadBlock block;
  Kernel<ThreadBlock>(block, *reinterpret_cast<Shared*>(shared), launch).run();
}

extern "C" __global__ void __launch_bounds__(block_threads, 2)
    tutti_transfers(const __grid_constant__ TransferLaunch launch) {
  __shared__ alignas(TransferShared) char shared[sizeof(TransferShared)];
  ThreadBlock block;
  TransferKernel<ThreadBlock>(block, *reinterpret_cast<TransferShared*>(shared), launch).run();
}

extern "C" __global__ void tutti_try_mapping(const ProbeLaunch launch) {
  probe<ThreadBlock>(launch);
}

}  // namespace tutti::cuda
