// Finding and loading modules. This is header-only and leaves the type of exception to its caller,
// so that the libraries that are built on the C ABI can use it too.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <filesystem>
#include <string>

namespace tutti {

// The folder of the shared library that holds `address`, or an empty path if the program itself
// holds it. Call this as the library is loaded: its path may be relative to the working directory.
inline std::filesystem::path library_folder(const void* address) {
  Dl_info info{};
  link_map* library = nullptr;
  dladdr1(address, &info, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP);
  if (library == nullptr || *library->l_name == 0) return {};
  std::error_code ignored;
  return std::filesystem::canonical(library->l_name, ignored).parent_path();
}

// Loads `file` for the life of the process and returns its `symbol`, or null if it has none. If the
// file cannot be loaded, this throws `make_error(file_exists, reason)`.
template <class Entry>
const Entry* load_symbol(const std::filesystem::path& file, const char* symbol,
                         const auto& make_error) {
  if (std::error_code ignored; !exists(file, ignored)) {
    throw make_error(false, file.string() + " does not exist");
  }
  void* const library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw make_error(true, std::string(dlerror()));
  return static_cast<const Entry*>(dlsym(library, symbol));
}

// Loads an optional part of tutti, which is built only with `build_needs` and loads only with
// `load_needs`. Its entry must have `version`. A failure throws `missing(what is needed, reason)`.
template <class Entry>
const Entry& load_own_module(const std::filesystem::path& file, const char* symbol, auto version,
                             const std::string& build_needs, const std::string& load_needs,
                             const auto& missing) {
  const auto* entry = load_symbol<Entry>(file, symbol, [&](bool exists, const std::string& why) {
    return missing(exists ? load_needs : "a tutti that was built with " + build_needs, why);
  });
  if (entry != nullptr && entry->version == version) return *entry;
  throw missing("this tutti's own module", file.string() + " is another's");
}

}  // namespace tutti
