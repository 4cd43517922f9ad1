#include "fused/cpu/threads.hpp"

#include <sched.h>

#include <fstream>

namespace tutti::fused {
namespace {

struct Affinity {
  std::array<char, 40> boot_id;  // Identifies the host, even from within a container.
  cpu_set_t cores;
};

}  // namespace

int cpus_per_rank(const Comm& comm) {
  Affinity mine{};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(mine.boot_id.data(), mine.boot_id.size());
  const bool knows_cores = sched_getaffinity(0, sizeof mine.cores, &mine.cores) == 0;
  std::vector<Affinity> all(comm.size());
  comm.allgather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
  if (!knows_cores) return INT32_MAX;

  const auto sharers = std::ranges::count_if(all, [&](Affinity& other) {
    CPU_AND(&other.cores, &other.cores, &mine.cores);
    return other.boot_id == mine.boot_id && CPU_COUNT(&other.cores) > 0;
  });
  return std::max<int>(1, CPU_COUNT(&mine.cores) / sharers);
}

}  // namespace tutti::fused
