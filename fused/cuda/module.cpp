#include "fused/cuda/module.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <filesystem>

namespace tutti::fused::cuda {
namespace {

std::filesystem::path find_module() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&find_module), &own);
  std::error_code ignored;
  return std::filesystem::canonical(own.dli_fname, ignored)
      .replace_filename("libtutti_fused_cuda.so");
}

// Found as the library is loaded, since its path may be relative to a directory that is then left.
const std::filesystem::path module_file = find_module();

const Module& open_module() {
  const auto missing = [](std::string_view what, std::string_view why) {
    return Error(TUTTI_UNSUPPORTED,
                 fmt::format("a fused call on CUDA memory needs {}: {}", what, why));
  };
  if (std::error_code ignored; !exists(module_file, ignored)) {
    throw missing("a tutti that was built with the CUDA Toolkit and cuBLASLt",
                  module_file.string() + " does not exist");
  }
  void* const library = dlopen(module_file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw missing("the NVIDIA driver and cuBLASLt", dlerror());
  const auto* module = static_cast<const Module*>(dlsym(library, "tutti_fused_cuda"));
  if (module == nullptr || std::string_view(module->version) != TUTTI_RELEASE) {
    throw missing("this tutti's own module", module_file.string() + " is another's");
  }
  return *module;
}

}  // namespace

const Module& load_module() {
  static const Module& module = open_module();
  return module;
}

}  // namespace tutti::fused::cuda
