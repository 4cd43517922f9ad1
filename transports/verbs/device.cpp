#include "transports/verbs/device.hpp"

#include <fmt/core.h>
#include <linux/capability.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <system_error>

#include "lib/os/fork_count.hpp"
#include "transports/verbs/host_facts.hpp"

namespace tutti::verbs {
namespace {

class DeviceList {
 public:
  DeviceList() : list_(ibv_get_device_list(&count_)) {}
  [[nodiscard]] std::span<ibv_device*> devices() const {
    return {list_.get(), list_ ? size_t(count_) : 0};
  }

 private:
  int count_ = 0;
  Owned<ibv_device*, ibv_free_device_list> list_;
};

std::vector<ibv_gid_entry> query_gids(const Device& device, uint8_t port, size_t table_size) {
  // The kernel's interface gives a buffer's length 16 bits, and only entries in use need room.
  std::vector<ibv_gid_entry> entries(
      std::min(table_size * device.limits().phys_port_cnt, UINT16_MAX / sizeof(ibv_gid_entry)));
  const ssize_t count = ibv_query_gid_table(device.context(), entries.data(), entries.size(), 0);
  entries.resize(std::max<ssize_t>(count, 0));
  // On an old kernel libibverbs reads sysfs, and fails for an interface of another namespace.
  for (uint32_t index = 0; count < 0 && index < table_size; ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(device.context(), port, index, &entry, 0) == 0) entries.push_back(entry);
  }
  return entries;
}

// A route names its GID by one byte.
std::vector<Gid> list_gids(const Device& device, uint8_t port, size_t table_size,
                           std::span<const InterfaceAddress> addresses) {
  std::vector<Gid> gids;
  for (const ibv_gid_entry& entry : query_gids(device, port, table_size)) {
    if (entry.port_num != port || entry.gid_index > UINT8_MAX) continue;
    Gid& gid = gids.emplace_back();
    gid.index = entry.gid_index;
    std::ranges::copy(entry.gid.raw, gid.bytes.begin());
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V1) gid.type = Gid::Type::roce_v1;
    if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) gid.type = Gid::Type::roce_v2;
    gid.is_foreign = is_foreign(gid, entry.ndev_ifindex, addresses);
  }
  return gids;
}

// An entry that cannot be read is 0, like an empty one.
std::vector<uint16_t> list_pkeys(const Device& device, uint8_t port, int table_size) {
  std::vector<uint16_t> pkeys(table_size);
  for (int index = 0; index < table_size; ++index) {
    __be16 pkey = 0;
    if (ibv_query_pkey(device.context(), port, index, &pkey) == 0) pkeys[index] = ntohs(pkey);
  }
  return pkeys;
}

Port query_port(ibv_device& listed, const Device& device, uint8_t number,
                std::span<const InterfaceAddress> addresses) {
  ibv_port_attr facts{};
  if (const int error = ibv_query_port(device.context(), number, &facts)) {
    return {.device = listed.name,
            .number = number,
            .unused = device.failure(error, "query a port").what()};
  }
  Port port{.device = listed.name,
            .number = number,
            .ethernet = facts.link_layer == IBV_LINK_LAYER_ETHERNET,
            .needs_global_route = (facts.flags & IBV_QPF_GRH_REQUIRED) != 0,
            .lid = facts.lid,
            .mtu = 128 << facts.active_mtu,
            .max_message = facts.max_msg_sz,
            .near = is_near(listed),
            .gids = list_gids(device, number, facts.gid_tbl_len, addresses)};
  // The kernel has worked the rate out, from codes that grow with each generation of hardware.
  std::ifstream(fmt::format("{}/ports/{}/rate", listed.ibdev_path, number)) >> port.gigabits;
  if (facts.state != IBV_PORT_ACTIVE) {
    port.unused = fmt::format("its state is \"{}\"", ibv_port_state_str(facts.state));
  } else if (!port.ethernet) {
    port.is_for_management = is_for_management(attributes_of(listed), vpd_of(listed));
    port.pkeys = list_pkeys(device, number, facts.pkey_tbl_len);
  }
  return port;
}

// CAP_IPC_LOCK lifts the limit, and containers often have it in place of a higher one. It counts
// only in the first user namespace, which maps every id.
size_t lockable_bytes() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> rights{};
  syscall(SYS_capget, &header, rights.data());
  uint64_t inner = 0;
  uint64_t outer = 0;
  uint64_t mapped_ids = 0;
  std::ifstream("/proc/self/uid_map") >> inner >> outer >> mapped_ids;
  if ((rights[0].effective >> CAP_IPC_LOCK & 1) != 0 && mapped_ids == UINT32_MAX) return SIZE_MAX;
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit.rlim_cur;
}

}  // namespace

std::vector<Port> list_ports() {
  std::vector<Port> ports;
  const DeviceList list;
  const std::vector<InterfaceAddress> addresses = interface_addresses();
  for (ibv_device* listed : list.devices()) {
    try {
      if (listed->transport_type != IBV_TRANSPORT_IB) {
        throw Failure(TUTTI_UNSUPPORTED, "it is neither InfiniBand nor RoCE");
      }
      const std::shared_ptr<Device> device = Device::open(listed->name);
      for (int number = 1; number <= device->limits().phys_port_cnt; ++number) {
        ports.push_back(query_port(*listed, *device, number, addresses));
      }
    } catch (const Failure& failure) {
      ports.push_back({.device = listed->name, .unused = failure.what()});
    }
  }
  std::ranges::stable_sort(ports, [](const Port& one, const Port& other) {
    return strverscmp(one.device.c_str(), other.device.c_str()) < 0;
  });
  return ports;
}

// A forked child must not use what its parent opened, so the count of forks is part of the key.
std::shared_ptr<Device> Device::open(const std::string& name) {
  static std::mutex mutex;
  static auto& devices = *new std::map<std::pair<int, std::string>, std::weak_ptr<Device>>;
  const std::lock_guard lock(mutex);
  std::weak_ptr<Device>& known = devices[{fork_count(), name}];
  std::shared_ptr<Device> device = known.lock();
  if (!device) known = device = std::make_shared<Device>(name);
  return device;
}

Device::Device(const std::string& name) : name_(name) {
  // Newer kernels copy pinned pages at a fork. Older ones must keep them from the child.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
  const DeviceList list;
  errno = ENODEV;
  for (ibv_device* listed : list.devices()) {
    if (listed->name == name) context_.reset(ibv_open_device(listed));
  }
  if (!context_) throw failure(errno, "open the device");
  domain_.reset(ibv_alloc_pd(context()));
  if (!domain_) throw failure(errno, "make a protection domain");
  if (const int error = ibv_query_device(context(), &limits_))
    throw failure(error, "query the device");
}

Failure Device::failure(int error, std::string_view what) const {
  std::string text =
      fmt::format("cannot {} on {}: {}", what, name_, std::generic_category().message(error));
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if ((error == ENOMEM || error == EPERM) && limit.rlim_cur != RLIM_INFINITY) {
    text += fmt::format(
        "; the limit on locked memory is {} KiB (ulimit -l), and each link needs about 256 KiB, "
        "and "
        "up to 2 MiB more on each device for large messages, so raise it, best to unlimited",
        limit.rlim_cur >> 10);
  }
  return {TUTTI_SYSTEM_ERROR, text};
}

Allowance try_allow(size_t bytes) {
  static std::atomic<size_t> allowed = 0;
  const size_t total = allowed += bytes;
  const Allowance allowance(&allowed, [bytes](void* /*count*/) { allowed -= bytes; });
  return total <= lockable_bytes() / 4 ? allowance : nullptr;
}

// Nothing polls this memory, so the device may reorder its writes up to the completion.
Registration::Registration(std::shared_ptr<Device> device, std::span<const std::byte> bytes,
                           unsigned access)
    : device_(std::move(device)),
      region_(ibv_reg_mr(device_->domain(), const_cast<std::byte*>(bytes.data()), bytes.size(),
                         access | IBV_ACCESS_RELAXED_ORDERING)),
      error_(errno) {}

// The region starts at offset 0 of the dma-buf, so the kernel takes only a `start` that begins a
// page.
Registration::Registration(std::shared_ptr<Device> device, const DeviceMemory& memory,
                           unsigned access)
    : device_(std::move(device)),
      region_(ibv_reg_dmabuf_mr(device_->domain(), 0, memory.bytes, memory.start, memory.dma_buf,
                                static_cast<int>(access | IBV_ACCESS_RELAXED_ORDERING))),
      error_(errno) {}

std::shared_ptr<Registration> Registration::require(const std::shared_ptr<Device>& device,
                                                    std::span<const std::byte> bytes,
                                                    unsigned access) {
  auto registration = std::make_shared<Registration>(device, bytes, access);
  if (*registration) return registration;
  throw device->failure(registration->error_, fmt::format("register {} KiB", bytes.size() >> 10));
}

}  // namespace tutti::verbs
