// Binding ranks to cores with hwloc.
#include "tools/run/cores.hpp"

#include <fmt/core.h>

#include <cstring>

#include "tools/run/system.hpp"

namespace tutti::run {

Cores::Cores(Binding binding, int ranks) : topology_(nullptr, hwloc_topology_destroy) {
  if (binding == Binding::none) return;
  hwloc_topology_t topology = nullptr;
  check(hwloc_topology_init(&topology), "cannot start hwloc");
  topology_.reset(topology);
  check(hwloc_topology_load(topology), "cannot read the topology (try --bind none)");

  // Ranks share a core's hardware threads only when they cannot have a core each.
  std::vector<Set> units = allowed(HWLOC_OBJ_CORE);
  if (std::ssize(units) < ranks) units = allowed(HWLOC_OBJ_PU);
  if (std::ssize(units) < ranks) {
    // Bind even so: the scheduler is slow to balance ranks that keep yielding, and the core with
    // the most ranks sets the pace.
    if (units.empty() || ranks % units.size() != 0) return;
    sharers_ = ranks / static_cast<int>(units.size());
    shares_ = std::move(units);
    return;
  }
  for (size_t unit = 0; unit < units.size(); ++unit) {
    if (unit * ranks / units.size() == shares_.size()) {
      shares_.push_back(std::move(units[unit]));
    } else {
      hwloc_bitmap_or(shares_.back().get(), shares_.back().get(), units[unit].get());
    }
  }
}

// The part of each object of a type that lies within this process's own binding.
std::vector<Cores::Set> Cores::allowed(hwloc_obj_type_t type) const {
  const Set own(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  check(hwloc_get_cpubind(topology_.get(), own.get(), 0),
        "cannot read the binding (try --bind none)");
  std::vector<Set> units;
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_by_type(topology_.get(), type, object)) != nullptr;) {
    Set unit(hwloc_bitmap_alloc(), hwloc_bitmap_free);
    hwloc_bitmap_and(unit.get(), object->cpuset, own.get());
    if (!hwloc_bitmap_iszero(unit.get())) units.push_back(std::move(unit));
  }
  return units;
}

void Cores::bind(int index) const {
  if (shares_.empty()) return;
  const bool bound = hwloc_set_cpubind(topology_.get(), shares_[index / sharers_].get(), 0) == 0;
  // Binding is only an optimisation, which a sandbox may deny; one notice for the host is enough.
  if (!bound && index == 0) {
    fmt::print(stderr, "tutti-run: the ranks run unbound: {}\n", std::strerror(errno));
  }
}

}  // namespace tutti::run
