#include "transports/ucx/runtime.hpp"

#include <fmt/core.h>
#include <linux/capability.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <thread>

#include "lib/os/fork_count.hpp"

extern "C" {
#include <ucs/debug/log_def.h>
}

namespace tutti::ucx {
namespace {

constexpr auto round_interval = std::chrono::milliseconds(20);
// With UCX's defaults, each of its RDMA transports posts 4096 receives of up to 8 KiB.
constexpr uint64_t worker_pinned_bytes = 128 << 20;
// Without these, UCX leaves shared memory and single copies out of an endpoint that reports errors.
// The second promises that a withdrawn buffer is not read, which the link sees to itself.
// Releases differ in whether such a key takes the prefix of its transport.
constexpr std::array shared_memory_settings{"MM_ERROR_HANDLING", "CMA_MEMORY_INVALIDATE"};

const char* without_prefix(const char* name) { return std::strchr(name, '_') + 1; }

// UCX would write to stdout, which is the application's.
ucs_log_func_rc_t log_to_stderr(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                ucs_log_level_t level,
                                const ucs_log_component_config_t* /*component*/, const char* format,
                                va_list arguments) {
  std::array<char, 2048> text{};
  std::vsnprintf(text.data(), text.size(), format, arguments);
  // It would complain of settings that tutti made for transports that are not in use.
  const std::string_view line = text.data();
  const auto is_named = [&](const char* name) {
    return line.find(without_prefix(name)) != line.npos;
  };
  if (line.starts_with("invalid configuration") &&
      std::ranges::any_of(shared_memory_settings, is_named)) {
    return UCS_LOG_FUNC_RC_STOP;
  }
  std::fprintf(stderr, "UCX %s: %s\n", ucs_log_level_names[level], text.data());
  return UCS_LOG_FUNC_RC_STOP;
}

// UCX offers this only as text, in which a resource's line ends in transport/device.
std::string list_resources(ucp_context_h context) {
  char* text = nullptr;
  size_t size = 0;
  FILE* stream = open_memstream(&text, &size);
  if (stream == nullptr) throw std::bad_alloc();
  ucp_context_print_info(context, stream);
  std::fclose(stream);
  std::istringstream report(text);
  std::free(text);
  std::string resources;
  for (std::string line; std::getline(report, line);) {
    if (line.find(" resource ") != line.npos) resources += line.substr(line.rfind(' '));
  }
  return resources;
}

uint64_t own_status(std::string_view field, std::ios_base& (*base)(std::ios_base&)) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != field;) continue;
  uint64_t value = 0;
  status >> base >> value;
  return value;
}

}  // namespace

void check(ucs_status_t status, const char* what) {
  if (status == UCS_OK) return;
  throw Failure(TUTTI_SYSTEM_ERROR,
                fmt::format("UCX cannot {}: {}", what, ucs_status_string(status)));
}

Runtime& Runtime::get() {
  static std::mutex mutex;
  static Runtime* current = nullptr;
  const std::lock_guard lock(mutex);
  if (current != nullptr && current->forks_ == fork_count()) return *current;
  current = new Runtime;
  // This runs before UCX's libraries are finalised.
  std::atexit([] {
    if (current->forks_ != fork_count()) return;
    const std::lock_guard rounds(current->mutex_);
    current->exiting_ = true;
  });
  return *current;
}

Runtime::Runtime() : forks_(fork_count()) {
  static std::once_flag redirected;
  if (std::getenv("UCX_LOG_FILE") == nullptr)
    std::call_once(redirected, ucs_log_push_handler, log_to_stderr);
  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, ucp_config_release);
  for (const char* name : shared_memory_settings) {
    if (std::getenv(fmt::format("UCX_{}", name).c_str()) != nullptr) continue;
    ucp_config_modify(config, name, "y");
    ucp_config_modify(config, without_prefix(name), "y");
  }
  const ucp_params_t parameters{
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  check(ucp_init(&parameters, config, &context_),
        "start, perhaps because of UCX_TLS or UCX_NET_DEVICES");
  resources_ = list_resources(context_);
}

void Runtime::check_room_for_worker() const {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  const bool pins = resources_.find("_verbs/") != std::string::npos ||
                    resources_.find("_mlx5/") != std::string::npos;
  if (!pins || limit.rlim_cur == RLIM_INFINITY) return;
  const bool exempt = (own_status("CapEff:", std::hex) >> CAP_IPC_LOCK & 1) != 0;
  if (exempt || (own_status("VmPin:", std::dec) << 10) + worker_pinned_bytes <= limit.rlim_cur)
    return;
  throw Failure(
      TUTTI_SYSTEM_ERROR,
      fmt::format(
          "the limit on locked memory is {} KiB (ulimit -l), and over RDMA each link may need "
          "{} MiB, so raise it, best to unlimited",
          limit.rlim_cur >> 10, worker_pinned_bytes >> 20));
}

// Links are joined on a thread of the library's, whose blocked signals the new thread inherits.
void Runtime::add_worker(Worker& worker) {
  const std::lock_guard lock(mutex_);
  if (!has_thread_) std::thread([this] { progress_idle_workers(); }).detach();
  has_thread_ = true;
  workers_.push_back(&worker);
}

void Runtime::remove_worker(Worker& worker) {
  const std::lock_guard lock(mutex_);
  std::erase(workers_, &worker);
}

void Runtime::progress_idle_workers() {
  pthread_setname_np(pthread_self(), "tutti-ucx");
  for (bool goes_on = true; goes_on;) {
    std::this_thread::sleep_for(round_interval);
    const std::lock_guard lock(mutex_);
    if (exiting_) return;
    for (Worker* worker : workers_) {
      const std::unique_lock turn(worker->mutex, std::try_to_lock);
      if (turn && !worker->armed) worker->progress();
    }
    goes_on = has_thread_ = !workers_.empty();
  }
}

}  // namespace tutti::ucx
