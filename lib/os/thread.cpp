#include "lib/os/thread.hpp"

#include <pthread.h>
#include <sched.h>

#include <csignal>
#include <system_error>

#include "lib/os/clock.hpp"
#include "lib/os/log.hpp"

namespace tutti {
namespace {

// A new thread inherits its creator's mask, so it is never open to a signal, even for a moment.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::thread start_thread(const char* name, std::span<const int> cpus, std::function<void()> body) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (const int cpu : cpus) CPU_SET(cpu, &allowed);
  const SignalsBlocked blocked;
  try {
    return std::thread([name, allowed, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      if (CPU_COUNT(&allowed) > 0 && sched_setaffinity(0, sizeof allowed, &allowed) != 0) {
        warn_once(TUTTI_LOG_WARN, "this process may not run on the CPUs in `cpus`");
      }
      body();
    });
  } catch (const std::system_error& error) {
    throw Failure(TUTTI_SYSTEM_ERROR,
                  fmt::format("cannot start a thread: {}; check ulimit -u", error.what()));
  }
}

void poll_for(std::span<pollfd> entries, double seconds) {
  const int64_t nanoseconds = as_duration(seconds).count();
  const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ppoll(entries.data(), entries.size(), &timeout, nullptr);
}

}  // namespace tutti
