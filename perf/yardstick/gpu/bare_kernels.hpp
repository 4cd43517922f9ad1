// An allreduce with no checks, no timeout and one type. Its counters are on the device, so a launch
// can be replayed.
#pragma once

#include "library.hpp"

namespace yardstick {

inline constexpr int threads = 512, max_blocks = 256;
inline constexpr size_t small_floats = 16 << 10;

struct Mailbox {
  uint2 lines[2][max_ranks][small_floats];  // A float and its call's number, stored as one.
  unsigned arrived[max_blocks][max_ranks];
  unsigned barriers[max_blocks], calls[max_blocks];
};
struct Peers {
  Mailbox* box[max_ranks];
  float *in[max_ranks], *out[max_ranks];
};

// Pushes each value with its flag, so that there is no fence and no barrier.
template <int Ranks>
__global__ void one_shot(Peers peers, int rank, size_t count) {
  Mailbox& mine = *peers.box[rank];
  const unsigned call = mine.calls[blockIdx.x] + 1;
  for (size_t i = blockIdx.x * threads + threadIdx.x; i < count; i += gridDim.x * threads) {
    const float own = peers.in[rank][i];
    for (int peer = 0; peer < Ranks; ++peer) {
      if (peer == rank) continue;
      asm volatile("st.volatile.global.v2.u32 [%0], {%1, %2};" ::"l"(
                       &peers.box[peer]->lines[call % 2][rank][i]),
                   "r"(__float_as_uint(own)), "r"(call));
    }
    float sum = 0;
    for (int peer = 0; peer < Ranks; ++peer) {
      unsigned bits = __float_as_uint(own), flag = peer == rank ? call : 0;
      while (flag != call) {
        asm volatile("ld.volatile.global.v2.u32 {%0, %1}, [%2];"
                     : "=r"(bits), "=r"(flag)
                     : "l"(&mine.lines[call % 2][peer][i]));
      }
      sum += __uint_as_float(bits);
    }
    peers.out[rank][i] = sum;
  }
  __syncthreads();
  if (threadIdx.x == 0) mine.calls[blockIdx.x] = call;
}

// Block b meets only block b of each peer, so all blocks of all ranks must be resident.
template <int Ranks>
__device__ void meet(const Peers& peers, int rank, unsigned number) {
  __syncthreads();
  if (threadIdx.x < Ranks) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(
                     &peers.box[threadIdx.x]->arrived[blockIdx.x][rank]),
                 "r"(number)
                 : "memory");
    for (unsigned seen = number - 1; int(seen - number) < 0;) {
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                   : "=r"(seen)
                   : "l"(&peers.box[rank]->arrived[blockIdx.x][threadIdx.x])
                   : "memory");
    }
  }
  __syncthreads();
}

// One launch: reduce my share from the peers' inputs, meet, and pull their shares from their
// outputs.
template <int Ranks>
__global__ void __launch_bounds__(threads, 2) two_shot(Peers peers, int rank, size_t count) {
  const unsigned number = peers.box[rank]->barriers[blockIdx.x];
  const size_t share = count / 4 / Ranks, first = blockIdx.x * threads + threadIdx.x,
               stride = gridDim.x * threads;
  float4* out = reinterpret_cast<float4*>(peers.out[rank]);
  meet<Ranks>(peers, rank, number + 1);
  for (size_t i = rank * share + first; i < (rank + 1) * share; i += stride) {
    float4 terms[Ranks], sum = {};
    for (int peer = 0; peer < Ranks; ++peer)
      terms[peer] = reinterpret_cast<float4*>(peers.in[peer])[i];
    for (const float4& term : terms)
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    out[i] = sum;
  }
  meet<Ranks>(peers, rank, number + 2);
  for (size_t i = first; i < share; i += stride) {
    float4 parts[Ranks];
    for (int step = 1; step < Ranks; ++step) {
      const int peer = (rank + step) % Ranks;
      parts[step] = reinterpret_cast<float4*>(peers.out[peer])[peer * share + i];
    }
    for (int step = 1; step < Ranks; ++step) out[(rank + step) % Ranks * share + i] = parts[step];
  }
  meet<Ranks>(peers, rank, number + 3);
  if (threadIdx.x == 0) peers.box[rank]->barriers[blockIdx.x] = number + 3;
}

}  // namespace yardstick
