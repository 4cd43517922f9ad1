// The part of the stand-in for the driver that loads the fused call's kernels, and runs their
// source with every access checked.
#include "fused/cuda/passes.hpp"

#include "tests/cuda/stand_in/state.hpp"

struct CUkern_st {
  std::string_view name;
  CUcontext context = nullptr;  // Set when the object serves as a CUfunction.
};

namespace tutti::stand_in {
namespace {

template <class Pass>
void submit_pass(const CUlaunchConfig& grid, const void* argument) {
  submit(grid.hStream, [grid, pass = *static_cast<const Pass*>(argument)] {
    const auto at = []<class T>(T* pointer) -> T& {
      const auto address = reinterpret_cast<CUdeviceptr>(pointer);
      require(address % sizeof(T) == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
      return *reinterpret_cast<T*>(translate(address, sizeof(T)));
    };
    // Backwards, since a loop that runs forwards would forgive a pass that overwrites its input.
    for (uint32_t row = grid.gridDimY; row-- > 0;) {
      for (uint32_t column = grid.gridDimX * grid.blockDimX; column-- > 0;) {
        fused::cuda::sweep(pass, at, column, row, grid.gridDimY);
      }
    }
  });
}

}  // namespace
}  // namespace tutti::stand_in

using namespace tutti::stand_in;
using tutti::fused::cuda::Copy;
using tutti::fused::cuda::Finish;

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* /*jitOptions*/,
                           void** /*jitOptionsValues*/, unsigned numJitOptions,
                           CUlibraryOption* /*libraryOptions*/, void** /*libraryOptionValues*/,
                           unsigned numLibraryOptions) {
  return call("cuLibraryLoadData", [&] {
    require(numJitOptions + numLibraryOptions == 0, CUDA_ERROR_NOT_SUPPORTED);
    require(*static_cast<const uint32_t*>(code) == 0xba55ed50, CUDA_ERROR_INVALID_IMAGE);
    *library = static_cast<CUlibrary>(const_cast<void*>(code));
  });
}

// The name must also occur in the fatbin.
CUresult cuLibraryGetKernel(CUkernel* pKernel, CUlibrary library, const char* name) {
  return call("cuLibraryGetKernel", [&] {
    static std::array<CUkern_st, 2> kernels{{{Copy::kernel}, {Finish::kernel}}};
    const auto* header = reinterpret_cast<const uint64_t*>(library);
    const std::string_view image(reinterpret_cast<const char*>(header + 2), header[1]);
    *pKernel = &kernels[kernels[0].name == name ? 0 : 1];
    require((*pKernel)->name == name && image.find(name) != image.npos, CUDA_ERROR_NOT_FOUND);
  });
}

// The first call in a context loads the kernel, which waits for the device.
CUresult cuKernelGetFunction(CUfunction* pFunc, CUkernel kernel) {
  return call("cuKernelGetFunction", [&] {
    static auto& functions = *new std::map<std::pair<CUkernel, CUcontext>, CUkern_st>;
    std::unique_lock lock(state().mutex);
    const auto [place, is_new] =
        functions.try_emplace({kernel, &current()}, CUkern_st{kernel->name, &current()});
    lock.unlock();
    if (is_new) synchronize(current());
    *pFunc = reinterpret_cast<CUfunction>(&place->second);
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** kernelParams,
                          void** extra) {
  return call("cuLaunchKernelEx", [&] {
    const auto& function = *reinterpret_cast<const CUkern_st*>(f);
    const CUlaunchConfig& grid = *config;
    require(function.context == &current(), CUDA_ERROR_INVALID_HANDLE);
    require(grid.gridDimX > 0 && grid.gridDimX <= INT32_MAX && grid.gridDimY > 0 &&
                grid.gridDimY <= 65535 && grid.blockDimX == tutti::fused::cuda::pass_threads &&
                grid.gridDimZ * grid.blockDimY * grid.blockDimZ == 1 && grid.numAttrs == 0 &&
                extra == nullptr,
            CUDA_ERROR_INVALID_VALUE);
    (function.name == Copy::kernel ? submit_pass<Copy> : submit_pass<Finish>)(grid,
                                                                              kernelParams[0]);
  });
}
