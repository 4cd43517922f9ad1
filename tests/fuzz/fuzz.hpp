// What the fuzz targets share. Each gives one parser the bytes that a peer might send, and none
// dials an address that it finds in them.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cassert>

#include "lib/control/wire.hpp"

namespace tutti::testing {

using Input = std::span<const std::byte>;

// A parser may refuse its input by throwing a Failure. Anything else that it throws is a finding.
void fuzz(Input input);

// Cuts up to `count` bytes off the front.
inline Input take(Input& input, size_t count) {
  const Input front = input.first(std::min(count, input.size()));
  input = input.subspan(front.size());
  return front;
}

inline size_t take_byte(Input& input) {
  const Input front = take(input, 1);
  return front.empty() ? 0 : std::to_integer<size_t>(front[0]);
}

// Decodes a message, and checks that it takes no more room than it came in and survives a round
// trip.
template <class T>
T decode_checked(Input input) {
  T message = decode<T>(input);
  const Bytes bytes = encode(message);
  assert(bytes.size() <= input.size() && encode(decode<T>(bytes)) == bytes);
  return message;
}

// A connection whose far end the target holds.
struct SocketPair {
  SocketPair() {
    std::array<int, 2> numbers{};
    const int result = socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, numbers.data());
    assert(result == 0);
    near = Descriptor([&] { return numbers[0]; });
    far = Descriptor([&] { return numbers[1]; });
  }

  void feed(Input bytes) const {
    const std::optional<size_t> written = write_some(far.get(), bytes);
    assert(written == bytes.size());
  }

  Descriptor near;
  Descriptor far;
};

}  // namespace tutti::testing
