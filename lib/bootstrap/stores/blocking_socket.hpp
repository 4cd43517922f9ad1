// Blocking writes and reads on a launcher's socket, within the deadline of an init.
#pragma once

#include "lib/bootstrap/init_deadline.hpp"
#include "lib/os/socket.hpp"

namespace tutti {

// The descriptor itself may be in blocking mode, so each transfer follows a poll.
struct BlockingSocket {
  void write(std::string_view text) const {
    for (auto rest = std::as_bytes(std::span(text)); !rest.empty();) {
      await(POLLOUT);
      rest = rest.subspan(moved(write_some(socket.get(), rest)));
    }
  }

  [[nodiscard]] std::string read(size_t size) const {
    std::string text(size, '\0');
    for (auto rest = std::as_writable_bytes(std::span(text)); !rest.empty();) {
      await(POLLIN);
      rest = rest.subspan(moved(read_some(socket.get(), rest)));
    }
    return text;
  }

  // An answer that is on its way gets a moment beyond the deadline, or the server would be blamed
  // for a rank that is late.
  void await(short event) const {
    const double since = deadline.waited();
    for (pollfd entry{socket.get(), event, 0}; entry.revents == 0; deadline.wait({&entry, 1})) {
      if (deadline.expired() && deadline.waited() > since + 2) {
        throw deadline.timeout(server + ", which does not answer");
      }
    }
  }

  [[nodiscard]] size_t moved(std::optional<size_t> result) const {
    if (!result) throw Failure(TUTTI_SYSTEM_ERROR, server + " has closed its connection");
    return *result;
  }

  const Descriptor& socket;
  std::string server;  // For errors.
  InitDeadline& deadline;
};

}  // namespace tutti
