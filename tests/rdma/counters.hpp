// Jobs on the Soft-RoCE devices, and what those have counted, which shows the way that data went.
#pragma once

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <array>
#include <fstream>
#include <optional>

#include "tests/failures/faults.hpp"
#include "tests/transports/outputs.hpp"

namespace tutti::testing {

inline constexpr size_t packet_bytes = 4096;
inline constexpr size_t mebi = 1 << 20;

// Nothing outside the virtual machine.
inline std::optional<uint64_t> packets_received(int device) {
  sleep_for(30ms);  // The kernel caches its counters for a few milliseconds.
  std::ifstream file(
      fmt::format("/sys/class/infiniband/rxe{}/ports/1/hw_counters/rcvd_pkts", device));
  uint64_t count = 0;
  return file >> count ? std::optional(count) : std::nullopt;
}

// A job whose even ranks have rxe0 and whose odd ones have rxe1, if those exist.
inline JobOptions on_both_devices(const std::string& transports, int size = 2,
                                  const Settings& more = {}) {
  return {.size = size,
          .settings = Settings{{"transports", transports}, {"log", "info"}} + more,
          .before_init = [emulated = packets_received(0).has_value()](Rank& me) {
            mark_warnings();
            if (!emulated) return;
            me.settings["verbs_devices"] = fmt::format("rxe{}", me.rank % 2);
            setenv("UCX_NET_DEVICES", fmt::format("rxe{}:1", me.rank % 2).c_str(), 1);
          }};
}

inline size_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  size_t kibibytes = 0;
  for (std::string word; status >> word && word != "VmPin:";) continue;
  RANK_CHECK(bool(status >> kibibytes));
  return kibibytes << 10;
}

// Root may pin any amount until the thread gives up that right.
inline void limit_locked_memory(size_t bytes) {
  const rlimit limit{bytes, bytes};
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, 2> rights{};
  RANK_CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
             syscall(SYS_capget, &header, rights.data()) == 0);
  rights[0].effective &= ~(1U << CAP_IPC_LOCK);
  RANK_CHECK(syscall(SYS_capset, &header, rights.data()) == 0);
}

inline JobOptions with_locked_memory_limit(const std::string& transports, size_t bytes) {
  JobOptions options = on_both_devices(transports);
  options.before_init = [=, usual = options.before_init](Rank& me) {
    usual(me);
    limit_locked_memory(bytes);
  };
  return options;
}

}  // namespace tutti::testing
