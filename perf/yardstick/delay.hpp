// A network with a fixed one-way delay, for kernels that lack netem. Each host has a tun device,
// and the relay passes every IPv4 packet to the device of its destination after the delay.
//
//   yardstick::DelayRelay relay(std::chrono::milliseconds(10));
//   relay.add_host("far0", "192.0.2.1");
//   relay.add_host("far1", "192.0.2.2");
//   std::jthread thread([&](std::stop_token stop) { relay.run(stop); });
//
// The caller moves each device into its host's namespace, gives it the address, and sets it up.
#pragma once

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <system_error>
#include <vector>

namespace yardstick {

class DelayRelay {
 public:
  explicit DelayRelay(std::chrono::nanoseconds delay) : delay_(delay) {}
  DelayRelay(const DelayRelay&) = delete;
  DelayRelay& operator=(const DelayRelay&) = delete;
  ~DelayRelay() {
    for (const pollfd& device : devices_) close(device.fd);
  }

  // Makes the device in the calling thread's network namespace, which needs CAP_NET_ADMIN.
  void add_host(const std::string& device, const std::string& address) {
    in_addr parsed{};
    if (inet_pton(AF_INET, address.c_str(), &parsed) != 1)
      throw std::invalid_argument(address + " is not an IPv4 address");
    const int tun = checked(open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC), "/dev/net/tun");
    devices_.push_back({tun, POLLIN, 0});
    addresses_.push_back(parsed.s_addr);

    // With these offloads, TCP passes 64 KiB at a time and computes no checksum, as with a NIC.
    ifreq request{};
    device.copy(request.ifr_name, IFNAMSIZ - 1);
    request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
    checked(ioctl(tun, TUNSETIFF, &request), "TUNSETIFF");
    checked(ioctl(tun, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4), "TUNSETOFFLOAD");
    request.ifr_mtu = mtu;
    configure(SIOCSIFMTU, request);
    request.ifr_qlen = queue_packets;
    configure(SIOCSIFTXQLEN, request);
  }

  // Returns within 50 ms of a request to stop.
  void run(const std::stop_token& stop = {}) {
    while (!stop.stop_requested()) {
      std::chrono::nanoseconds wait = std::chrono::milliseconds(50);
      if (!in_flight_.empty())
        wait =
            std::clamp<std::chrono::nanoseconds>(in_flight_.front().due - Clock::now(), {}, wait);
      const timespec timeout{0, wait.count()};
      ppoll(devices_.data(), devices_.size(), &timeout, nullptr);
      for (const pollfd& device : devices_)
        if ((device.revents & POLLIN) != 0) receive(device.fd);
      deliver();
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Jumbo frames, as in a data centre. A larger MTU would inflate TCP's first congestion window.
  static constexpr int mtu = 9000;
  // A tun device drops what its queue cannot hold, so the queue is longer than any TCP window.
  static constexpr int queue_packets = 1 << 14;
  // The size of virtio_net_hdr, which precedes each packet. Its header does not compile as C++.
  static constexpr size_t offload_header = 10;
  // Reading no more than this from one device at a time keeps deliveries punctual.
  static constexpr int burst_packets = 16;

  struct Packet {
    Clock::time_point due;
    int device;
    size_t size;
    std::vector<std::byte> buffer;
  };

  static int checked(int result, const char* what) {
    if (result < 0) throw std::system_error(errno, std::generic_category(), what);
    return result;
  }

  static void configure(unsigned long setting, ifreq& request) {
    const int control = checked(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket");
    const int result = ioctl(control, setting, &request);
    close(control);
    checked(result, request.ifr_name);
  }

  void receive(int device) {
    for (int packet = 0; packet < burst_packets; ++packet) {
      if (spare_.empty()) spare_.emplace_back(offload_header + IP_MAXPACKET);
      std::vector<std::byte>& buffer = spare_.back();
      const ssize_t size = read(device, buffer.data(), buffer.size());
      if (size <= 0) return;
      iphdr header{};
      std::memcpy(&header, buffer.data() + offload_header, sizeof header);
      const auto host = std::ranges::find(addresses_, header.daddr);
      if (header.version != 4 || host == addresses_.end()) continue;
      in_flight_.push_back({Clock::now() + delay_, devices_[host - addresses_.begin()].fd,
                            static_cast<size_t>(size), std::move(buffer)});
      spare_.pop_back();
    }
  }

  void deliver() {
    const auto now = Clock::now();
    for (; !in_flight_.empty() && in_flight_.front().due <= now; in_flight_.pop_front()) {
      Packet& packet = in_flight_.front();
      // The write fails if the device is down, and the packet is then lost, as on a real link.
      [[maybe_unused]] const ssize_t sent = write(packet.device, packet.buffer.data(), packet.size);
      spare_.push_back(std::move(packet.buffer));
    }
  }

  std::chrono::nanoseconds delay_;
  std::vector<pollfd> devices_;
  std::vector<in_addr_t> addresses_;  // In the order of devices_.
  std::deque<Packet> in_flight_;      // In the order of their due times.
  std::vector<std::vector<std::byte>> spare_;
};

}  // namespace yardstick
