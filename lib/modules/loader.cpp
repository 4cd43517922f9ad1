#include "lib/modules/loader.hpp"

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <map>
#include <set>

#include "lib/os/descriptor.hpp"
#include "lib/os/log.hpp"
#include "lib/os/shared_library.hpp"
#include "transports/shm/shm.hpp"
#include "transports/tcp/tcp.hpp"

namespace tutti {
namespace {

namespace fs = std::filesystem;

fs::path find_module_folder() {
  const fs::path folder = library_folder(reinterpret_cast<void*>(&find_module_folder));
  if (!folder.empty()) return folder / "tutti";
  // This code is part of a program, which lies beside the folder of libraries.
  std::error_code ignored;
  const fs::path prefix = fs::canonical("/proc/self/exe", ignored).parent_path().parent_path();
  return prefix / TUTTI_LIBDIR / "tutti";
}

// The path is never destroyed, since the library's threads may outlive `main`.
const fs::path& module_folder = *new fs::path(find_module_folder());

fs::path file_of(std::string_view module) {
  return is_module_path(module) ? fs::path(module) : module_folder / fmt::format("{}.so", module);
}

// Some libraries, UCX among them, install signal handlers and a stack for them as they are loaded.
class KeptSignals {
 public:
  KeptSignals() {
    for (int number = 1; number < NSIG; ++number) sigaction(number, nullptr, &actions_[number]);
    sigaltstack(nullptr, &stack_);
  }
  KeptSignals(const KeptSignals&) = delete;

  ~KeptSignals() {
    for (int number = 1; number < NSIG; ++number) {
      struct sigaction current {};
      sigaction(number, nullptr, &current);
      if (current.sa_handler != actions_[number].sa_handler) {
        sigaction(number, &actions_[number], nullptr);
      }
    }
    sigaltstack(&stack_, nullptr);
  }

 private:
  std::array<struct sigaction, NSIG> actions_{};
  stack_t stack_{};
};

const ModuleEntry& open_module(const fs::path& file, tutti_status if_absent) {
  const KeptSignals signals;
  const auto* entry = load_symbol<ModuleEntry>(file, "tutti_module", [&](bool, const auto& why) {
    return Failure(if_absent, printable(why));
  });
  if (entry == nullptr) refuse("{} is no transport: it lacks tutti_module", file.string());
  if (entry->version != module_interface_version) {
    refuse(
        "{} was built for version {} of the transport interface, and this tutti has version {}; "
        "build it again",
        file.string(), entry->version, module_interface_version);
  }
  return *entry;
}

cuda::Driver& open_cuda() {
  const auto missing = [](std::string_view what, std::string_view why) {
    return Failure(TUTTI_UNSUPPORTED,
                   printable(fmt::format("CUDA memory needs {}: {}", what, why)));
  };
  const auto& entry =
      load_own_module<cuda::Entry>(file_of(cuda_module), "tutti_cuda", cuda::Entry::current_version,
                                   "the CUDA Toolkit", "the NVIDIA driver", missing);
  try {
    return entry.driver();
  } catch (const Failure& failure) {
    throw missing("a usable GPU", failure.what());
  }
}

constexpr ModuleEntry shm_entry{.make = [](const ModuleContext& context) {
  const auto found = context.settings.find("single_copy");
  if (found == context.settings.end() || found->second == "auto") return make_shm_transport({});
  return make_shm_transport({found->second == "1" ? SingleCopy::always : SingleCopy::never});
}};
constexpr ModuleEntry tcp_entry{.make = [](const ModuleContext&) { return make_tcp_transport(); }};

struct LoadedModules {
  std::mutex mutex;
  std::map<std::string, const ModuleEntry*> entries;
};

}  // namespace

bool is_module_path(std::string_view transport) { return transport.find('/') != transport.npos; }

std::string transport_name(std::string_view transport) {
  return is_module_path(transport) ? fs::path(transport).stem().string() : std::string(transport);
}

std::vector<std::string> transport_names() {
  std::vector<std::string> names{"cuda_ipc", "shm", "verbs", "ucx", "tcp"};
  std::set<std::string> others;
  std::error_code ignored;
  for (const auto& file : fs::directory_iterator(module_folder, ignored)) {
    if (file.path().extension() == ".so") others.insert(file.path().stem());
  }
  for (const std::string& name : names) others.erase(name);
  names.insert(names.end(), others.begin(), others.end());
  return names;
}

bool is_installed(std::string_view transport) {
  std::error_code ignored;
  return transport == shm_name || transport == tcp_name || exists(file_of(transport), ignored);
}

// libibverbs lists only the devices that have such a file. Sysfs would not do, since a container
// sees its host's devices there.
void require_hardware(std::string_view transport) {
  if (transport != "verbs") return;
  std::error_code ignored;
  for (const auto& file : fs::directory_iterator("/dev/infiniband", ignored)) {
    if (file.path().filename().string().starts_with("uverbs")) return;
  }
  throw Failure(TUTTI_UNSUPPORTED, "this host has no RDMA device");
}

const ModuleEntry& load_transport(std::string_view transport) {
  if (transport == shm_name) return shm_entry;
  if (transport == tcp_name) return tcp_entry;
  const std::string text(transport);
  auto& loaded = per_process<LoadedModules>();
  const std::lock_guard lock(loaded.mutex);
  const ModuleEntry*& entry = loaded.entries[text];
  if (entry == nullptr) {
    entry = &open_module(file_of(text),
                         is_module_path(text) ? TUTTI_INVALID_ARGUMENT : TUTTI_UNSUPPORTED);
  }
  return *entry;
}

cuda::Driver& load_cuda() {
  static cuda::Driver& driver = open_cuda();
  return driver;
}

}  // namespace tutti
