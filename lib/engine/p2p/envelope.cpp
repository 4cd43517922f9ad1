#include "lib/engine/p2p/envelope.hpp"

#include <algorithm>
#include <cstring>

#include "lib/reduce/types.hpp"

namespace tutti {
namespace {

struct Header {
  uint64_t tag;
  uint64_t count;
  uint16_t dtype;
  uint16_t is_on_device;
  uint32_t label_size;
};

}  // namespace

Failure malformed_packet() {
  return {TUTTI_SYSTEM_ERROR, "a peer sent a malformed point-to-point message"};
}

Envelope Envelope::read(Packet packet, std::span<const std::byte> bytes) {
  Header header{};
  if (bytes.size() < sizeof header) throw malformed_packet();
  std::memcpy(&header, bytes.data(), sizeof header);
  bytes = bytes.subspan(sizeof header);
  if (header.dtype >= types.size() || header.count > PTRDIFF_MAX / types[header.dtype].size ||
      header.label_size > std::min<size_t>(bytes.size(), TUTTI_LABEL_MAX)) {
    throw malformed_packet();
  }
  const std::span data = bytes.subspan(header.label_size);
  if (data.size() != (packet == Packet::eager ? header.count * types[header.dtype].size : 0)) {
    throw malformed_packet();
  }
  const std::string_view label(reinterpret_cast<const char*>(bytes.data()), header.label_size);
  return {header.tag, header.count, static_cast<tutti_dtype>(header.dtype),
          label,      data,         header.is_on_device != 0};
}

size_t Envelope::size() const { return sizeof(Header) + label.size() + data.size(); }

void Envelope::write(std::byte* out) const {
  const Header header{tag, count, static_cast<uint16_t>(dtype), uint16_t(is_on_device),
                      static_cast<uint32_t>(label.size())};
  std::memcpy(out, &header, sizeof header);
  out = std::ranges::copy(std::as_bytes(std::span(label)), out + sizeof header).out;
  std::copy(data.begin(), data.end(), out);
}

}  // namespace tutti
