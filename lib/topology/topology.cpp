#include "lib/topology/topology.hpp"

#include <fmt/core.h>
#include <hwloc.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "lib/os/descriptor.hpp"

namespace tutti {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;
static_assert(std::is_same_v<uint64_t, unsigned long>);

Bitmap bitmap_of(const CpuMask& cpus) {
  Bitmap bitmap(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  if (!bitmap) throw std::bad_alloc();
  if (!cpus.empty()) hwloc_bitmap_from_ulongs(bitmap.get(), cpus.size(), cpus.data());
  return bitmap;
}

std::vector<hwloc_obj_t> objects_of(hwloc_topology_t topology, hwloc_obj_type_t type) {
  std::vector<hwloc_obj_t> objects;
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_by_type(topology, type, object)) != nullptr;) {
    objects.push_back(object);
  }
  return objects;
}

// Takes the nearest memory, since farther memory, such as CXL's, is local to more CPUs.
int numa_of(hwloc_topology_t topology, hwloc_obj_t holder) {
  hwloc_obj_t memory =
      hwloc_get_obj_inside_cpuset_by_type(topology, holder->cpuset, HWLOC_OBJ_PU, 0);
  while (memory != nullptr && memory->memory_arity == 0) memory = memory->parent;
  if (memory == nullptr || hwloc_bitmap_isincluded(holder->cpuset, memory->cpuset) == 0) return -1;
  while (memory->type != HWLOC_OBJ_NUMANODE) memory = memory->memory_first_child;
  return static_cast<int>(memory->os_index);
}

int cache_of(hwloc_obj_t holder) {
  int cache = -1;
  for (; holder != nullptr; holder = holder->parent) {
    if (hwloc_obj_type_is_dcache(holder->type) != 0)
      cache = static_cast<int>(holder->logical_index);
  }
  return cache;
}

// Returns "" for a device of another kind. The vendor test leaves out a server's display adapter.
std::string name_of(hwloc_obj_t device, DeviceKind kind) {
  if (kind != DeviceKind::gpu) {
    const auto type =
        kind == DeviceKind::rdma ? HWLOC_OBJ_OSDEV_OPENFABRICS : HWLOC_OBJ_OSDEV_NETWORK;
    return device->attr->osdev.type == type && device->name != nullptr ? device->name : "";
  }
  constexpr unsigned display_class = 0x03, accelerator_class = 0x12;
  constexpr std::array<unsigned, 3> nvidia_amd_intel{0x10de, 0x1002, 0x8086};
  const auto& pci = device->attr->pcidev;
  const unsigned base = pci.class_id >> 8;
  if (base != display_class && base != accelerator_class) return "";
  if (std::ranges::count(nvidia_amd_intel, pci.vendor_id) == 0) return "";
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func);
}

struct KnownPositions {
  std::mutex mutex;
  std::map<CpuMask, Position> positions;
};

}  // namespace

CpuMask allowed_cpus() {
  CpuMask mask(128);
  sched_getaffinity(0, mask.size() * sizeof mask[0], reinterpret_cast<cpu_set_t*>(mask.data()));
  while (!mask.empty() && mask.back() == 0) mask.pop_back();
  return mask;
}

std::string describe_cpus(const CpuMask& cpus) {
  const Bitmap bitmap = bitmap_of(cpus);
  std::string text(hwloc_bitmap_list_snprintf(nullptr, 0, bitmap.get()), '\0');
  hwloc_bitmap_list_snprintf(text.data(), text.size() + 1, bitmap.get());
  return text;
}

Topology::Topology(Detail detail) : topology_(nullptr, hwloc_topology_destroy) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) throw system_failure("start hwloc");
  topology_.reset(topology);
  // Ranks in different cgroups must number the caches alike.
  hwloc_topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  // The first of these moves the thread from core to core, and the others start drivers or look
  // for displays. Linux's own files say all that is needed.
  for (const char* name : {"x86", "gl", "opencl", "cuda", "nvml", "rsmi", "levelzero"}) {
    hwloc_topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, name);
  }
  if (detail == Detail::devices) {
    hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  }
  if (hwloc_topology_load(topology) != 0) throw system_failure("read the topology with hwloc");
}

Position Topology::position_of(const CpuMask& cpus) const {
  hwloc_obj_t holder = hwloc_get_obj_covering_cpuset(topology_.get(), bitmap_of(cpus).get());
  if (holder == nullptr) return {};
  return {numa_of(topology_.get(), holder), cache_of(holder)};
}

// A device's distance is the size of the smallest part of the machine that holds it and the CPUs.
std::vector<std::string> Topology::nearest(DeviceKind kind, const CpuMask& cpus) const {
  hwloc_topology_t topology = topology_.get();
  std::map<int, std::vector<std::string>> by_distance;
  const auto type = kind == DeviceKind::gpu ? HWLOC_OBJ_PCI_DEVICE : HWLOC_OBJ_OS_DEVICE;
  for (hwloc_obj_t device : objects_of(topology, type)) {
    std::string name = name_of(device, kind);
    if (name.empty()) continue;
    const Bitmap both = bitmap_of(cpus);
    hwloc_bitmap_or(both.get(), both.get(),
                    hwloc_get_non_io_ancestor_obj(topology, device)->cpuset);
    hwloc_obj_t holder = hwloc_get_obj_covering_cpuset(topology, both.get());
    if (holder == nullptr) holder = hwloc_get_root_obj(topology);
    by_distance[hwloc_bitmap_weight(holder->cpuset)].push_back(std::move(name));
  }
  return by_distance.empty() ? std::vector<std::string>() : by_distance.begin()->second;
}

std::vector<Topology::Domain> Topology::domains() const {
  std::vector<Domain> domains;
  for (hwloc_obj_t cpu : objects_of(topology_.get(), HWLOC_OBJ_PU)) {
    const Position position{numa_of(topology_.get(), cpu), cache_of(cpu)};
    auto domain = std::ranges::find(domains, position, &Domain::position);
    if (domain == domains.end()) domain = domains.insert(domain, {position});
    const size_t word = cpu->os_index / 64;
    domain->cpus.resize(std::max(domain->cpus.size(), word + 1));
    domain->cpus[word] |= uint64_t{1} << cpu->os_index % 64;
  }
  return domains;
}

Position position_on_this_host(const CpuMask& cpus) try {
  int count = 0;
  for (const uint64_t word : cpus) count += std::popcount(word);
  if (count == 0 || count >= sysconf(_SC_NPROCESSORS_ONLN)) return {};
  auto& known = per_process<KnownPositions>();
  const std::lock_guard lock(known.mutex);
  if (!known.positions.contains(cpus)) {
    known.positions[cpus] = Topology(Topology::Detail::cpus).position_of(cpus);
  }
  return known.positions[cpus];
} catch (const Failure&) {
  return {};
}

}  // namespace tutti
