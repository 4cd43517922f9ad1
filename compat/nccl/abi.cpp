#include "compat/nccl/abi.hpp"

#include "compat/nccl/errors.hpp"
#include "lib/os/shared_library.hpp"

namespace tutti::nccl {
namespace {

// The path is never destroyed, since a static destructor may make the first call.
const std::filesystem::path& own_folder =
    *new std::filesystem::path(library_folder(reinterpret_cast<void*>(&Abi::load)));

}  // namespace

Abi Abi::load() {
  const std::filesystem::path file = own_folder.parent_path().parent_path() / TUTTI_SONAME;
  void* const library = load_library(file.c_str());
  if (library == nullptr) throw Error(ncclSystemError, dlerror());
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) throw Error(ncclSystemError, dlerror());
  };
  Abi functions{};
#define TUTTI_ABI_FIND(name) find(functions.name, "tutti_" #name);
  TUTTI_ABI_FUNCTIONS(TUTTI_ABI_FIND)
#undef TUTTI_ABI_FIND
  return functions;
}

}  // namespace tutti::nccl
