// Two ends of a TLS connection in one thread, with the wire between them in the test's hands.
#pragma once

#include <sys/socket.h>

#include <array>

#include "lib/control/keys.hpp"
#include "lib/control/wire.hpp"

namespace tutti::testing {

// A session, and the other end of its socket.
struct TlsEnd {
  TlsEnd(TlsSession::Role role, const std::vector<Key>& keys,
         uint64_t records_per_key = TlsSession::default_records_per_key) {
    std::array numbers{-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, numbers.data());
    socket = tutti::Descriptor([&] { return numbers[0]; });
    wire = tutti::Descriptor([&] { return numbers[1]; });
    std::vector<Psk> psks;
    for (const Key& key : keys) psks.push_back(psk_of(key));
    tls = std::make_unique<TlsSession>(socket.get(), role, psks, records_per_key);
  }

  // Up to `most` of the bytes that the session has put on the wire.
  [[nodiscard]] Bytes take(size_t most = 64 << 10) const {
    Bytes bytes(most);
    bytes.resize(read_some(wire.get(), bytes).value_or(0));
    return bytes;
  }
  // Returns how many its socket has taken.
  size_t give(std::span<const std::byte> bytes) {
    return bytes.empty() ? 0 : write_some(wire.get(), bytes).value_or(0);
  }

  tutti::Descriptor socket;
  tutti::Descriptor wire;
  std::unique_ptr<TlsSession> tls;
};

// A write of nothing drives the handshake, which takes three flights.
inline void shake_hands(TlsEnd& client, TlsEnd& server) {
  for (int round = 0; round < 2; ++round) {
    client.tls->write({});
    server.give(client.take());
    server.tls->write({});
    client.give(server.take());
  }
}

}  // namespace tutti::testing
