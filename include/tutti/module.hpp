// A module is a transport that is loaded at run time. The library swaps the ends' addresses, tests
// the path, and falls back if that fails. A module needs only this header, and links against
// nothing of tutti's. See docs/internals/adding-a-transport.md.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <tutti/transport.hpp>

namespace tutti {

// Grows with every release that changes this header or transport.hpp.
inline constexpr int module_interface_version = 2;

// What the library offers to a transport.
struct ModuleContext {
  using Maker = std::function<std::shared_ptr<void>(std::span<std::byte> buffer)>;

  // Caches something that depends on an address, such as a memory registration. `make` runs once
  // for each `owner` and each buffer from tutti_mem_alloc or tutti_mem_register, and the library
  // drops the result before that buffer is freed. Returns null if `bytes` lie in no such buffer.
  std::shared_ptr<void> (*keep)(std::span<const std::byte> bytes, const void* owner,
                                const Maker& make);
  // The values of the transports' settings, by key. One that is not set is absent.
  std::map<std::string, std::string> settings;
};

struct ModuleEntry {
  int version = module_interface_version;  // The first field in every version.
  // Throws a Failure that says why the transport is unusable. TUTTI_UNSUPPORTED means that this
  // host lacks it, which is no cause for a warning.
  std::unique_ptr<Transport> (*make)(const ModuleContext& context) = nullptr;
  // Lines for tutti-info, if the module has any.
  std::vector<std::string> (*survey)(const ModuleContext& context) = nullptr;
  // The keys of the module's own settings. Each starts with the module's name and an underscore.
  std::span<const std::string_view> settings;
};

}  // namespace tutti

// Each module defines this.
extern "C" [[gnu::visibility("default")]] const tutti::ModuleEntry tutti_module;
