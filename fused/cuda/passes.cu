// The kernels of passes.hpp, on real threads.
#include "fused/cuda/passes.hpp"

namespace tutti::fused::cuda {

static __device__ void run(const auto& pass) {
  sweep(pass, DirectAccess(), blockIdx.x * pass_threads + threadIdx.x, blockIdx.y, gridDim.y);
}

extern "C" __global__ void tutti_fused_copy(const Copy pass) { run(pass); }
extern "C" __global__ void tutti_fused_finish(const Finish pass) { run(pass); }

}  // namespace tutti::fused::cuda
