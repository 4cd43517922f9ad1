#include "fused/cpu/threads.hpp"

#include <sched.h>

#include <fstream>

namespace tutti::fused {
namespace {

struct Seat {
  std::array<char, 40> kernel;  // Containers share their host's cores, and this too.
  cpu_set_t cores;
};

}  // namespace

int share_of_cores(const Comm& comm) {
  Seat mine{};
  std::ifstream("/proc/sys/kernel/random/boot_id").read(mine.kernel.data(), mine.kernel.size());
  const bool knows_cores = sched_getaffinity(0, sizeof mine.cores, &mine.cores) == 0;
  std::vector<Seat> seats(comm.size());
  comm.allgather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(seats)));
  if (!knows_cores) return INT32_MAX;

  const auto rivals = std::ranges::count_if(seats, [&](Seat& other) {
    CPU_AND(&other.cores, &other.cores, &mine.cores);
    return other.kernel == mine.kernel && CPU_COUNT(&other.cores) > 0;
  });
  return std::max<int>(1, CPU_COUNT(&mine.cores) / rivals);
}

}  // namespace tutti::fused
