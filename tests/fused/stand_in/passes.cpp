// The part of the stand-in for the driver that runs the source of the fused call's kernels, with
// every access checked.
#include "fused/cuda/passes.hpp"

#include "tests/cuda/stand_in/kernels.hpp"
#include "tests/cuda/stand_in/state.hpp"

namespace tutti::stand_in {
namespace {

template <class Pass>
std::function<void()> prepare_pass(const void* argument, Grid grid) {
  return [grid, pass = *static_cast<const Pass*>(argument)] {
    const auto at = []<class T>(T* pointer) -> T& {
      const auto address = reinterpret_cast<CUdeviceptr>(pointer);
      require(address % sizeof(T) == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
      return *reinterpret_cast<T*>(translate(address, sizeof(T)));
    };
    // Backwards, since a loop that runs forwards would forgive a pass that overwrites its input.
    for (uint32_t row = grid.rows; row-- > 0;) {
      for (uint32_t column = grid.columns * fused::cuda::pass_threads; column-- > 0;) {
        fused::cuda::sweep(pass, at, column, row, grid.rows);
      }
    }
  };
}

template <class Pass>
void add_pass() {
  kernel_sources().push_back(
      {Pass::kernel, fused::cuda::pass_threads, prepare_pass<Pass>, /*checks_image=*/true});
}

[[gnu::constructor]] void add_passes() {
  add_pass<fused::cuda::Copy>();
  add_pass<fused::cuda::Finish>();
}

}  // namespace
}  // namespace tutti::stand_in
