// The request and its answer are those of rtnetlink(7).
#include "tools/info/cluster/route.hpp"

#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <cstring>

namespace tutti::info::cluster {
namespace {

struct RouteMessage {
  nlmsghdr header;
  rtmsg route;
  std::array<char, 1024> attributes;

  void add(uint16_t type, const void* value, size_t size) {
    const rtattr attribute{static_cast<uint16_t>(RTA_LENGTH(size)), type};
    char* const end = &attributes[header.nlmsg_len - NLMSG_LENGTH(sizeof route)];
    std::memcpy(end, &attribute, sizeof attribute);
    std::memcpy(end + sizeof attribute, value, size);
    header.nlmsg_len += RTA_SPACE(size);
  }
};

std::optional<NetworkPort> port_at(const Descriptor& any_socket, unsigned index) {
  ifreq request{};
  if (if_indextoname(index, request.ifr_name) == nullptr) return std::nullopt;
  if (ioctl(any_socket.get(), SIOCGIFMTU, &request) != 0) return std::nullopt;
  return NetworkPort{request.ifr_name, request.ifr_mtu};
}

}  // namespace

std::optional<NetworkPort> find_route(const Address& from, const Address& to) {
  const auto bits = static_cast<uint8_t>(8 * to.host.size());
  RouteMessage message{
      {NLMSG_LENGTH(sizeof(rtmsg)), RTM_GETROUTE, NLM_F_REQUEST},
      {uint8_t(to.family == Address::Family::ipv4 ? AF_INET : AF_INET6), bits, bits}};
  message.add(RTA_SRC, from.host.data(), from.host.size());
  message.add(RTA_DST, to.host.data(), to.host.size());
  // A route with several paths may choose one by the ports.
  const uint8_t protocol = IPPROTO_TCP;
  const std::array<uint16_t, 2> ports{htons(from.port), htons(to.port)};
  message.add(RTA_IP_PROTO, &protocol, sizeof protocol);
  message.add(RTA_SPORT, &ports[0], sizeof ports[0]);
  message.add(RTA_DPORT, &ports[1], sizeof ports[1]);

  const Descriptor kernel(
      [] { return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE); });
  if (send(kernel.get(), &message, message.header.nlmsg_len, 0) < 0) return std::nullopt;
  // The kernel has answered by the time that `send` returns.
  const ssize_t size = recv(kernel.get(), &message, sizeof message, MSG_DONTWAIT);
  if (size < 0 || message.header.nlmsg_type != RTM_NEWROUTE) return std::nullopt;
  int left = static_cast<int>(size - NLMSG_LENGTH(sizeof(rtmsg)));
  for (rtattr* next = RTM_RTA(&message.route); RTA_OK(next, left); next = RTA_NEXT(next, left)) {
    if (next->rta_type == RTA_OIF) return port_at(kernel, *static_cast<unsigned*>(RTA_DATA(next)));
  }
  return std::nullopt;
}

}  // namespace tutti::info::cluster
