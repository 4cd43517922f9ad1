// Shares out the processors that this process may use among the ranks of one host.
#pragma once

#include <hwloc.h>

#include <memory>
#include <vector>

namespace tutti::run {

enum class Binding {
  share,   // a share of the cores each, or no binding if there are too few
  spread,  // the same, but with too few, one processor each in turn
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
};

}  // namespace tutti::run
