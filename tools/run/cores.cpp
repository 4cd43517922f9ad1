// Binding ranks to cores with hwloc.
#include "tools/run/cores.hpp"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <sstream>

#include "tools/run/system.hpp"

namespace tutti::run {

std::optional<Unit> unit_named(const std::string& name) {
  static const std::map<std::string, Unit> units{
      {"share", Unit::share},     {"none", Unit::none},         {"board", Unit::none},
      {"machine", Unit::none},    {"hwthread", Unit::hwthread}, {"rr", Unit::hwthread},
      {"core", Unit::core},       {"l1cache", Unit::core},      {"l2cache", Unit::l2cache},
      {"l3cache", Unit::l3cache}, {"numa", Unit::numa},         {"socket", Unit::socket},
      {"package", Unit::socket}};
  const auto found = units.find(name);
  return found == units.end() ? std::nullopt : std::optional(found->second);
}

std::string Binding::encode() const {
  return fmt::format("{} {} {:d} {:d}", int(unit), count, spread, report);
}

Binding Binding::decode(const std::string& text) {
  Binding binding;
  int unit = 0;
  std::istringstream(text) >> unit >> binding.count >> binding.spread >> binding.report;
  binding.unit = Unit(unit);
  return binding;
}

Cores::Cores(const Binding& binding, int ranks)
    : topology_(nullptr, hwloc_topology_destroy), ranks_(ranks) {
  if (binding.unit == Unit::none) return;
  hwloc_topology_t topology = nullptr;
  check(hwloc_topology_init(&topology), "cannot start hwloc");
  topology_.reset(topology);
  check(hwloc_topology_load(topology), "cannot read the topology (try --bind none)");
  if (binding.unit == Unit::share) {
    share_equally();
  } else {
    give_units(binding);
  }
}

void Cores::share_equally() {
  // Ranks share a core's hardware threads only when they cannot have a core each.
  std::vector<Set> units = allowed(HWLOC_OBJ_CORE);
  if (std::ssize(units) < ranks_) units = allowed(HWLOC_OBJ_PU);
  if (std::ssize(units) < ranks_) {
    // Bind even so: the scheduler is slow to balance ranks that keep yielding, and the core with
    // the most ranks sets the pace.
    if (!units.empty() && ranks_ % units.size() == 0) give_units({.unit = Unit::hwthread});
    return;
  }
  for (size_t unit = 0; unit < units.size(); ++unit) {
    if (unit * ranks_ / units.size() == shares_.size()) {
      shares_.push_back(std::move(units[unit]));
    } else {
      hwloc_bitmap_or(shares_.back().get(), shares_.back().get(), units[unit].get());
    }
  }
}

// Where the units do not suffice, neighbouring ranks share them.
void Cores::give_units(const Binding& binding) {
  constexpr std::array types{HWLOC_OBJ_PU,      HWLOC_OBJ_CORE,     HWLOC_OBJ_L2CACHE,
                             HWLOC_OBJ_L3CACHE, HWLOC_OBJ_NUMANODE, HWLOC_OBJ_PACKAGE};
  const std::vector<Set> units = allowed(types.at(int(binding.unit) - int(Unit::hwthread)));
  if (units.empty())
    throw std::runtime_error("--bind-to names a unit that this host does not show");
  const size_t count = std::clamp<size_t>(binding.count, 1, units.size());
  const size_t places = units.size() / count, ranks = ranks_;
  for (size_t rank = 0; rank < ranks; ++rank) {
    const size_t place = binding.spread || ranks > places ? rank * places / ranks : rank;
    const Set& share = shares_.emplace_back(hwloc_bitmap_alloc(), hwloc_bitmap_free);
    for (const Set& part : std::span(units).subspan(place * count, count)) {
      hwloc_bitmap_or(share.get(), share.get(), part.get());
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
  const bool bound = hwloc_set_cpubind(topology_.get(), shares_[index].get(), 0) == 0;
  // Binding is only an optimisation, which a sandbox may deny; one notice for the host is enough.
  if (!bound && index == 0) {
    fmt::print(stderr, "tutti-run: the ranks run unbound: {}\n", std::strerror(errno));
  }
}

int Cores::threads(int index) const {
  std::array<cpu_set_t, 16> own{};
  sched_getaffinity(0, sizeof own, own.data());
  int cpus = CPU_COUNT_S(sizeof own, own.data()) / ranks_;
  if (!shares_.empty()) cpus = std::min(cpus, hwloc_bitmap_weight(shares_[index].get()));
  return std::max(cpus, 1);
}

std::string Cores::describe(int index) const {
  if (shares_.empty()) return "all";
  std::array<char, 1024> text{};
  hwloc_bitmap_list_snprintf(text.data(), text.size(), shares_[index].get());
  return text.data();
}

}  // namespace tutti::run
