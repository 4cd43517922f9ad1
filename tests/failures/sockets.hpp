// Network faults for the TCP connections of the calling process. The functions make raw system
// calls, since ThreadSanitizer would report their use of the library's descriptors as a race.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <vector>

namespace tutti::testing {

inline std::vector<int> tcp_connections() {
  std::vector<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    sockaddr_storage peer{};
    socklen_t length = sizeof peer;
    if (syscall(SYS_getpeername, socket, &peer, &length) != 0) continue;
    if (peer.ss_family == AF_INET || peer.ss_family == AF_INET6) sockets.push_back(socket);
  }
  return sockets;
}

// Both ends see a reset, and unacknowledged data is lost. Returns the number of connections.
inline size_t reset_tcp_connections() {
  const std::vector<int> sockets = tcp_connections();
  const sockaddr nowhere{AF_UNSPEC};
  for (const int socket : sockets) syscall(SYS_connect, socket, &nowhere, sizeof nowhere);
  return sockets.size();
}

// `option` is SO_SNDBUF or SO_RCVBUF.
inline void resize_tcp_buffers(int option, int bytes) {
  for (const int socket : tcp_connections()) {
    syscall(SYS_setsockopt, socket, SOL_SOCKET, option, &bytes, sizeof bytes);
  }
}

}  // namespace tutti::testing
