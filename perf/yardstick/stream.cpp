// A plain TCP stream: blocking calls, and default socket options.
//
//   stream receive PORT        prints the bytes a second that arrive once the rate is steady
//   stream send PORT ADDRESS   sends until the receiver closes the connection
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t buffer_bytes = 1 << 20;

[[noreturn]] static void fail(const char* what) {
  std::perror(what);
  std::exit(1);
}

static double receive_for(int connection, Clock::duration duration) {
  std::vector<char> buffer(buffer_bytes);
  const auto start = Clock::now();
  double bytes = 0;
  while (Clock::now() - start < duration) {
    const ssize_t got = recv(connection, buffer.data(), buffer.size(), 0);
    if (got <= 0) fail("recv");
    bytes += static_cast<double>(got);
  }
  return bytes / std::chrono::duration<double>(Clock::now() - start).count();
}

static void receive_stream(const sockaddr_in& address) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener, 1) != 0)
    fail("listen");
  const int connection = accept(listener, nullptr, nullptr);
  if (connection < 0) fail("accept");
  receive_for(connection, 1s);  // Slow start ends, and the kernel grows the socket buffers.
  std::printf("%.0f\n", receive_for(connection, 1500ms));
}

static void send_stream(const sockaddr_in& address) {
  const auto deadline = Clock::now() + 10s;
  int connection = -1;
  while (true) {
    connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(connection, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0)
      break;
    if (Clock::now() > deadline) fail("connect");
    close(connection);
    std::this_thread::sleep_for(10ms);
  }
  const std::vector<char> buffer(buffer_bytes, 1);
  while (send(connection, buffer.data(), buffer.size(), MSG_NOSIGNAL) > 0) continue;
}

int main(int argc, char** argv) {
  const std::string role = argc > 2 ? argv[1] : "";
  sockaddr_in address{};
  address.sin_family = AF_INET;
  if (!role.empty()) address.sin_port = htons(static_cast<uint16_t>(std::atoi(argv[2])));
  if (role == "receive" && argc == 3) {
    receive_stream(address);
  } else if (role == "send" && argc == 4 && inet_pton(AF_INET, argv[3], &address.sin_addr) == 1) {
    send_stream(address);
  } else {
    std::fputs("usage: stream receive PORT | stream send PORT ADDRESS\n", stderr);
    return 2;
  }
}
