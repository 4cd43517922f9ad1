// Finds the sockets that the library has open in this process.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <vector>

namespace tutti::testing {

// -1 if the descriptor has no such option.
inline int option_of(int socket, int level, int name) {
  int value = -1;
  socklen_t length = sizeof value;
  getsockopt(socket, level, name, &value, &length);
  return value;
}

// The standard streams are left out, and no test has a socket beyond 1023.
inline std::vector<int> own_sockets(int protocol, bool listening) {
  std::vector<int> sockets;
  for (int number = 3; number < 1024; ++number) {
    sockaddr_storage peer{};
    socklen_t length = sizeof peer;
    if (option_of(number, SOL_SOCKET, SO_PROTOCOL) != protocol) continue;
    if (listening ? option_of(number, SOL_SOCKET, SO_ACCEPTCONN) == 1
                  : getpeername(number, reinterpret_cast<sockaddr*>(&peer), &length) == 0) {
      sockets.push_back(number);
    }
  }
  return sockets;
}

inline std::vector<int> tcp_connections() { return own_sockets(IPPROTO_TCP, false); }
inline std::vector<int> unix_listeners() { return own_sockets(0, true); }

}  // namespace tutti::testing
