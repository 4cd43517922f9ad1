// PMIx, as Open MPI's mpirun and Slurm's srun offer it, as a store. The library is loaded
// when it is needed, and the few types below follow the ABI that its versions 2 to 5 share.
#include <dlfcn.h>
#include <sys/auxv.h>

#include <filesystem>

#include "lib/bootstrap/ancestors.hpp"
#include "lib/bootstrap/background_call.hpp"
#include "lib/bootstrap/stores/store.hpp"
#include "lib/os/descriptor.hpp"

namespace tutti {
namespace {

struct Process {
  std::array<char, 256> job;
  uint32_t rank;
};

struct Value {
  enum class Type : uint16_t { boolean = 1, string = 3, uint32 = 14 } type;
  union {
    bool flag;
    const char* text;
    uint32_t number;
    std::array<void*, 3> largest;
  };
};

struct Info {
  std::array<char, 512> key;
  uint32_t flags;
  Value value;
};

constexpr uint32_t any_rank = UINT32_MAX - 1;
constexpr uint8_t global_scope = 3;
constexpr int timed_out = -24, not_found = -46, partial_success = -52;

// A process can hold only one libpmix.so.2, and an MPI that is loaded later gets the same. So the
// system's comes last: after the launcher's own, which its MPI was built with, and after the one of
// the environment that holds the program, such as conda's.
void* load_pmix() {
  constexpr const char* name = "libpmix.so.2";
  constexpr int flags = RTLD_NOW | RTLD_GLOBAL;
  if (void* loaded = dlopen(name, flags | RTLD_NOLOAD)) return loaded;
  if (getauxval(AT_SECURE) != 0) return dlopen(name, flags);
  std::vector<std::string> paths;
  for (const std::string& process : lineage()) paths.push_back(find_mapped_file(process, name));
  std::error_code ignored;
  const auto folder = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  if (folder.filename() == "bin") paths.push_back(folder.parent_path() / "lib" / name);
  for (const std::string& path : paths) {
    if (void* loaded = path.empty() ? nullptr : dlopen(path.c_str(), flags)) return loaded;
  }
  return dlopen(name, flags);
}

void* library() {
  static void* const handle = load_pmix();
  return handle;
}

// The arguments must have exactly the types that the function declares.
template <class Result = int, class... Arguments>
Result call(const char* name, Arguments... arguments) {
  void* function = library() == nullptr ? nullptr : dlsym(library(), name);
  if (function == nullptr) {
    refuse(
        "the launcher speaks PMIx, but libpmix.so.2 cannot be loaded; put it on the library "
        "path, or set address");
  }
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

void check(int status, const char* action) {
  if (status == 0) return;
  throw Failure(TUTTI_SYSTEM_ERROR,
                fmt::format("PMIx cannot {} ({}); set address to do without it", action,
                            call<const char*>("PMIx_Error_string", status)));
}

constexpr const Info* no_info = nullptr;

struct PmixSession {
  std::mutex mutex;
  std::optional<Process> self;
  // Whether tutti or MPI may have fetched rank 0's values, which PMIx then never fetches again.
  bool fetched = false;
  // The inits that have begun to use PMIx, and have not got their ticket through.
  std::atomic<int> users = 0;

  std::mutex fence;
};

// PMIx counts its users, so MPI may start before or after this. A launcher ends the job when a
// process exits while it still has one.
Process start() {
  auto& session = per_process<PmixSession>();
  const std::lock_guard lock(session.mutex);
  if (session.self) return *session.self;
  session.fetched = session.fetched || call("PMIx_Initialized") != 0;
  Process self{};
  check(call("PMIx_Init", &self, no_info, size_t{0}), "reach the launcher");
  session.self = self;
  std::atexit([] {
    if (std::exchange(per_process<PmixSession>().self, {}))
      call("PMIx_Finalize", no_info, size_t{0});
  });
  return self;
}

// Open MPI 5.0 cannot find its own rank if PMIx is initialised before MPI_Init. So under its
// launcher a rank lets go of PMIx, before it meets the others and any of them can start a fence.
void finish() {
  auto& session = per_process<PmixSession>();
  const std::lock_guard lock(session.mutex);
  if (--session.users > 0 || std::getenv("PRTE_LAUNCHED") == nullptr) return;
  session.self.reset();
  call("PMIx_Finalize", no_info, size_t{0});
}

// Waits until the rank has committed its values. Empty if `key` is not among them.
std::optional<std::string> get_value(uint32_t rank, const std::string& key) {
  const Process owner{start().job, rank};
  Value* value = nullptr;
  const int status = call("PMIx_Get", &owner, key.c_str(), no_info, size_t{0}, &value);
  if (status == not_found || status == timed_out) return std::nullopt;
  check(status, "get a value");
  const bool is_text = value->type == Value::Type::string;
  std::string text = is_text ? value->text : std::to_string(value->number);
  if (is_text) std::free(const_cast<char*>(value->text));
  std::free(value);
  return text;
}

// Only a fence renews what has been fetched. The first ticket does without, because in a fence
// nobody can tell which rank is missing.
void renew_if_fetched() {
  auto& session = per_process<PmixSession>();
  const Process all{start().job, any_rank};
  const std::lock_guard lock(session.fence);
  if (!std::exchange(session.fetched, true)) return;
  const Info collect{{"pmix.collect"}, 0, {.type = Value::Type::boolean, .flag = true}};
  // A rank that is late in an earlier init lets go of PMIx, which ends the fence without it.
  int status = partial_success;
  for (int tries = 0; status == partial_success && tries < 16; ++tries) {
    status = call("PMIx_Fence", &all, size_t{1}, &collect, size_t{1});
  }
  check(status, "share a value");
}

// Any call of PMIx may block, so each runs in the background.
constexpr const char* pmix_server = "the launcher's PMIx server";

class Pmix final : public KeyValueStore {
 public:
  explicit Pmix(InitDeadline& deadline) : KeyValueStore(Scope::this_job, deadline) {}

 private:
  void set(const std::string& key, const std::string& text) override {
    begin();
    const auto put = [key, text] {
      start();
      Value value{.type = Value::Type::string, .text = text.c_str()};
      check(call("PMIx_Put", global_scope, key.c_str(), &value), "put a value");
      check(call("PMIx_Commit"), "commit a value");
    };
    call_in_background(put, pmix_server, deadline_);
    renew();
    call_in_background(finish, pmix_server, deadline_);
  }

  std::optional<std::string> get(const std::string& key) override {
    if (begin()) renew();
    auto value = call_in_background([key] { return get_value(0, key); },
                                    "rank 0, which has not called init", deadline_);
    if (value) call_in_background(finish, pmix_server, deadline_);
    return value;
  }

  // Returns false if this init has begun already.
  bool begin() {
    if (std::exchange(has_begun_, true)) return false;
    ++per_process<PmixSession>().users;
    return true;
  }

  void renew() {
    call_in_background(start, pmix_server, deadline_);
    call_in_background(renew_if_fetched,
                       "a rank that has not called init; it is one that does not report this",
                       deadline_);
  }

  bool has_begun_ = false;
};

}  // namespace

std::unique_ptr<KeyValueStore> open_pmix(InitDeadline& deadline) {
  return std::make_unique<Pmix>(deadline);
}

bool pmix_is_installed() { return library() != nullptr; }

int ask_pmix_for_size(InitDeadline& deadline) {
  const auto size = call_in_background([] { return get_value(any_rank, "pmix.job.size"); },
                                       pmix_server, deadline);
  check(size ? 0 : not_found, "tell the size of the job");
  return std::stoi(size.value_or(""));
}

}  // namespace tutti
