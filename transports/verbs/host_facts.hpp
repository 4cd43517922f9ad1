// What the choice of ports needs to know from Linux, and libibverbs does not tell.
#pragma once

#include <fmt/core.h>
#include <ifaddrs.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netpacket/packet.h>
#include <rdma/rdma_netlink.h>
#include <sched.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "transports/verbs/ports.hpp"

namespace tutti::verbs {

// The main thread stands for the rank, since the library's own threads may be bound elsewhere.
inline bool is_near(const ibv_device& device) {
  int node = -1;
  std::ifstream(fmt::format("{}/device/numa_node", device.ibdev_path)) >> node;
  cpu_set_t allowed{};
  if (node < 0 || sched_getaffinity(getpid(), sizeof allowed, &allowed) != 0) return true;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const std::string link = fmt::format("/sys/devices/system/cpu/cpu{}/node{}", cpu, node);
    if (access(link.c_str(), F_OK) == 0) return true;
  }
  return false;
}

// The card's vital product data, which only root may read. That is slow, so a process reads it
// once, and not again for each communicator.
inline std::string vpd_of(const ibv_device& device) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, std::string>;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = known.try_emplace(device.name);
  if (is_new) {
    std::ostringstream bytes;
    bytes << std::ifstream(fmt::format("{}/device/vpd", device.ibdev_path)).rdbuf();
    entry->second = bytes.str();
  }
  return entry->second;
}

// The kernel's netlink attributes for the device, or none if it does not answer.
inline std::string attributes_of(ibv_device& device) {
  struct {
    nlmsghdr header;
    nlattr attribute;
    int32_t index;
  } const request{{.nlmsg_len = sizeof request,
                   .nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET),
                   .nlmsg_flags = NLM_F_REQUEST},
                  {sizeof(nlattr) + sizeof(int32_t), RDMA_NLDEV_ATTR_DEV_INDEX},
                  ibv_get_device_index(&device)};
  const int kernel = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_RDMA);
  if (kernel < 0) return {};
  std::array<char, 4096> reply{};
  send(kernel, &request, sizeof request, 0);  // The kernel answers within this call.
  const ssize_t size = recv(kernel, reply.data(), reply.size(), 0);
  close(kernel);
  nlmsghdr header{};
  std::memcpy(&header, reply.data(), sizeof header);
  if (size < ssize_t{sizeof header} || header.nlmsg_type != request.header.nlmsg_type) return {};
  return {reply.data() + sizeof header, reply.data() + size};
}

// Those of the calling thread's network namespace.
inline std::vector<InterfaceAddress> interface_addresses() {
  std::vector<InterfaceAddress> addresses;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return addresses;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const auto add = [&](const void* start, size_t size) {
      const auto* bytes = static_cast<const uint8_t*>(start);
      addresses.push_back({if_nametoindex(entry->ifa_name), {bytes, bytes + size}});
    };
    const sockaddr* address = entry->ifa_addr;
    const int family = address != nullptr ? address->sa_family : AF_UNSPEC;
    if (family == AF_INET) add(&reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
    if (family == AF_INET6) add(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, 16);
    if (family == AF_PACKET) add(reinterpret_cast<const sockaddr_ll*>(address)->sll_addr, 6);
  }
  return addresses;
}

}  // namespace tutti::verbs
