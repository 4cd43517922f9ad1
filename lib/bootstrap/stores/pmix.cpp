// PMIx, as Open MPI's mpirun and Slurm's srun offer it, as a store. The library is loaded
// when it is needed, and the few types below follow the ABI that its versions 2 to 5 share.
#include <dlfcn.h>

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
constexpr int timed_out = -24, not_found = -46;

void* library() {
  static void* const handle = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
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

  std::mutex fence;
};

// PMIx counts its users, so MPI may start before or after this. A launcher ends the job when a
// process exits while it still has one.
Process start() {
  auto& session = per_process<PmixSession>();
  const std::lock_guard lock(session.mutex);
  if (session.self) return *session.self;
  session.fetched = call("PMIx_Initialized") != 0;
  Process self{};
  check(call("PMIx_Init", &self, no_info, size_t{0}), "reach the launcher");
  session.self = self;
  std::atexit([] {
    if (per_process<PmixSession>().self) call("PMIx_Finalize", no_info, size_t{0});
  });
  return self;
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
  check(call("PMIx_Fence", &all, size_t{1}, &collect, size_t{1}), "share a value");
}

// Any call of PMIx may block, so each runs in the background.
constexpr const char* pmix_server = "the launcher's PMIx server";

class Pmix final : public KeyValueStore {
 public:
  explicit Pmix(InitDeadline& deadline) : KeyValueStore(Scope::this_job, deadline) {}

 private:
  void set(const std::string& key, const std::string& text) override {
    const auto put = [key, text] {
      start();
      Value value{.type = Value::Type::string, .text = text.c_str()};
      check(call("PMIx_Put", global_scope, key.c_str(), &value), "put a value");
      check(call("PMIx_Commit"), "commit a value");
    };
    call_in_background(put, pmix_server, deadline_);
    renew();
  }

  std::optional<std::string> get(const std::string& key) override {
    if (!std::exchange(is_renewed_, true)) renew();
    return call_in_background([key] { return get_value(0, key); },
                              "rank 0, which has not called init", deadline_);
  }

  void renew() {
    call_in_background(start, pmix_server, deadline_);
    call_in_background(renew_if_fetched,
                       "a rank that has not called init; it is one that does not report this",
                       deadline_);
  }

  bool is_renewed_ = false;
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
