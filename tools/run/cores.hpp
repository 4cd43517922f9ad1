// Divides the CPUs that this process may use among the ranks of one host.
#pragma once

#include <hwloc.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace tutti::run {

// What a rank is bound to. From `hwthread` on, each unit is larger than the last.
enum class Unit {
  share,  // an equal share of the CPUs for each rank, if they can be shared equally
  none,
  hwthread,
  core,
  l2cache,
  l3cache,
  numa,
  socket,
};
// By its name in Open MPI or MPICH.
std::optional<Unit> unit_named(const std::string& name);

struct Binding {
  Unit unit = Unit::share;
  int count = 1;        // units for each rank
  bool spread = false;  // ranks that leave units over lie evenly apart, not side by side
  bool report = false;

  // For the message to an agent.
  std::string encode() const;
  static Binding decode(const std::string& text);
};

class Cores {
 public:
  Cores(const Binding& binding, int ranks);
  // Binds the calling process to the share of the host's rank number `index`.
  void bind(int index) const;
  // How many threads that rank can run without taking a CPU from another.
  int threads(int index) const;
  // Its CPUs, as in "0-3,8".
  std::string describe(int index) const;

 private:
  using Set = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;
  std::vector<Set> allowed(hwloc_obj_type_t type) const;
  void share_equally();
  void give_units(const Binding& binding);

  std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> topology_;
  int ranks_;
  std::vector<Set> shares_;  // one for each rank, or none if the ranks run unbound
};

}  // namespace tutti::run
