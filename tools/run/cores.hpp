// Divides the CPUs that this process may use among the ranks of one host.
#pragma once

#include <hwloc.h>

#include <memory>
#include <vector>

namespace tutti::run {

enum class Binding {
  share,  // an equal share of the CPUs for each rank, if they can be shared equally
  none,
};

class Cores {
 public:
  Cores(Binding binding, int ranks);
  // Binds the calling process to the share of the host's rank number `index`.
  void bind(int index) const;

 private:
  using Set = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;
  std::vector<Set> allowed(hwloc_obj_type_t type) const;

  std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> topology_;
  std::vector<Set> shares_;
  int sharers_ = 1;  // The ranks in each share.
};

}  // namespace tutti::run
