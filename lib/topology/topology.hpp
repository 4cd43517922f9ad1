// The shape of this host, from hwloc, and where in it a thread runs. hwloc's variables
// HWLOC_XMLFILE and HWLOC_SYNTHETIC put another machine in its place.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

struct hwloc_topology;

namespace tutti {

// Bit b of word w stands for CPU 64 w + b.
using CpuMask = std::vector<uint64_t>;

// The CPUs that the calling thread may run on. Empty if a sandbox hides them.
CpuMask allowed_cpus();
// Formats a mask as, for example, "0-3,8".
std::string describe_cpus(const CpuMask& cpus);

// The NUMA node and the last-level cache that hold every CPU of a mask, or -1 if none does.
struct Position {
  int numa = -1;
  int cache = -1;

  bool operator==(const Position&) const = default;
};

enum class DeviceKind : uint8_t { network, rdma, gpu };

class Topology {
 public:
  // Devices take far longer to find than CPUs do.
  enum class Detail : uint8_t { cpus, devices };

  struct Domain {
    Position position;
    CpuMask cpus;
  };

  explicit Topology(Detail detail);

  [[nodiscard]] Position position_of(const CpuMask& cpus) const;
  // All the devices of a kind that are nearest to the CPUs, in the order of the PCI tree. A NIC
  // is named as the system names it, and a GPU by its bus address.
  [[nodiscard]] std::vector<std::string> nearest(DeviceKind kind, const CpuMask& cpus) const;
  // The CPUs, grouped by position.
  [[nodiscard]] std::vector<Domain> domains() const;

 private:
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> topology_;
};

// For init. It never fails, skips hwloc for an unbound thread, and caches its result in a process.
Position position_on_this_host(const CpuMask& cpus);

}  // namespace tutti
