#include "fused/cuda/module.hpp"

#include <fmt/core.h>

#include "lib/os/shared_library.hpp"

namespace tutti::fused::cuda {
namespace {

const std::filesystem::path own_folder = library_folder(&own_folder);

Error missing(std::string_view what, std::string_view why) {
  return {TUTTI_UNSUPPORTED, fmt::format("a fused call on CUDA memory needs {}: {}", what, why)};
}

}  // namespace

const Module& load_module() {
  static const auto& module = load_own_module<Module>(
      own_folder / "libtutti_fused_cuda.so", "tutti_fused_cuda", std::string_view(TUTTI_RELEASE),
      "the CUDA Toolkit and cuBLASLt", "the NVIDIA driver and cuBLASLt", missing);
  return module;
}

}  // namespace tutti::fused::cuda
