// The shape of this host, from hwloc, and where in it a thread runs. hwloc's variables
// HWLOC_XMLFILE and HWLOC_SYNTHETIC put another machine in its place.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

struct hwloc_topology;

namespace tutti {

// Bit b of word w stands for processor 64 w + b.
using CpuMask = std::vector<uint64_t>;

// Those that the calling thread may run on. Empty if a sandbox hides them.
CpuMask allowed_cpus();
// Such as "0-3,8".
std::string describe_cpus(const CpuMask& cpus);

// The NUMA node and the last-level cache that hold all of some processors, or -1.
struct Position {
  int numa = -1;
  int cache = -1;

  bool operator==(const Position&) const = default;
};

enum class DeviceKind : uint8_t { network, rdma, gpu };

class Topology {
 public:
  // Devices take far longer to find than processors do.
  enum class Detail : uint8_t { processors, devices };

  struct Domain {
    Position position;
    CpuMask cpus;
  };

  explicit Topology(Detail detail);

  [[nodiscard]] Position position_of(const CpuMask& cpus) const;
  // All the devices of a kind that are nearest to the processors, in the order of the PCI tree. A
  // network or RDMA card goes by the system's name, and a GPU by its bus address.
  [[nodiscard]] std::vector<std::string> nearest(DeviceKind kind, const CpuMask& cpus) const;
  // The processors, in groups that have one position.
  [[nodiscard]] std::vector<Domain> domains() const;

 private:
  std::unique_ptr<hwloc_topology, void (*)(hwloc_topology*)> topology_;
};

// For init. It never fails, spares an unbound thread the cost of hwloc, and lets a process pay
// once.
Position position_on_this_host(const CpuMask& cpus);

}  // namespace tutti
