// The encoding of control messages. A message is a struct whose `fields()` ties its members
// together. Numbers travel as they lie in memory, since all ranks share one byte order, and a
// string or a vector is its length and then its elements.
#pragma once

#include <tutti/transport.hpp>

#include <cstring>
#include <span>
#include <tuple>
#include <type_traits>
#include <vector>

#include "lib/os/socket.hpp"

namespace tutti {

using Bytes = std::vector<std::byte>;

struct Malformed : Failure {
  Malformed() : Failure(TUTTI_SYSTEM_ERROR, "a peer sent a malformed message") {}
};

namespace wire {

template <class T>
concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;
template <class T>
concept List = requires(T list) {
  list.push_back({});
};

inline auto fields_of(Address& address) {
  return std::tie(address.family, address.host, address.port);
}
auto fields_of(auto& message) { return message.fields(); }

template <class T>
void write(Bytes& bytes, const T& value) {
  if constexpr (Number<T>) {
    bytes.resize(bytes.size() + sizeof value);
    std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
  } else if constexpr (List<T>) {
    write(bytes, static_cast<uint32_t>(value.size()));
    for (const auto& element : value) write(bytes, element);
  } else {
    std::apply([&](const auto&... field) { (write(bytes, field), ...); },
               fields_of(const_cast<T&>(value)));
  }
}

template <class T>
void read(std::span<const std::byte>& bytes, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    uint8_t number = 0;
    read(bytes, number);
    value = number != 0;
  } else if constexpr (Number<T>) {
    if (bytes.size() < sizeof value) throw Malformed();
    std::memcpy(&value, bytes.data(), sizeof value);
    bytes = bytes.subspan(sizeof value);
    if constexpr (std::is_same_v<T, tutti_status>) {
      if (value < TUTTI_OK || value > TUTTI_SYSTEM_ERROR) throw Malformed();
    }
  } else if constexpr (List<T>) {
    // The length reserves nothing: a list grows only as its elements turn out to be there.
    uint32_t length = 0;
    for (read(bytes, length); length > 0; --length) {
      value.push_back({});
      read(bytes, value.back());
    }
  } else {
    std::apply([&](auto&... field) { (read(bytes, field), ...); }, fields_of(value));
  }
}

}  // namespace wire

template <class T>
Bytes encode(const T& message) {
  Bytes bytes;
  wire::write(bytes, message);
  return bytes;
}

// Reads a T from the front of `bytes`.
template <class T>
T decode(std::span<const std::byte> bytes) {
  T message{};
  wire::read(bytes, message);
  return message;
}

}  // namespace tutti
