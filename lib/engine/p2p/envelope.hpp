// What travels on a point-to-point link. A small message is sent eagerly, while the receiver's
// budget lasts. Any other takes MPI's rendezvous protocol: it is offered, and its chunks follow
// only when a receive has been matched.
#pragma once

#include <tutti/transport.hpp>

namespace tutti {

// The low byte of a link message's signature. The rest is a number: that of an envelope, counted
// from 1, unless the comment says otherwise.
enum class Packet : uint8_t {
  eager,    // An envelope and the data.
  offer,    // An envelope.
  lost,     // The envelope of an eager message whose send succeeded, but that a broken link lost.
  grant,    // A receive is ready for the offer.
  drop,     // The receive did not match, or has all that streamed, so no data is wanted.
  cancel,   // The send has timed out.
  query,    // Does the offer still stand? Its cancellation may be waiting for room.
  confirm,  // The offer still stands.
  chunk,    // The next part of the data.
  credit,   // This many bytes of the eager budget are free again.
  resume,   // On a link that replaces a broken one: this many envelopes have arrived so far.
  route,    // In place of a grant; see device_end.hpp. Its bytes are for the device end.
  streams,  // The sender takes the route.
};

constexpr uint64_t signature_of(Packet packet, uint64_t number) {
  return number << 8 | static_cast<uint8_t>(packet);
}

inline constexpr size_t max_eager_bytes = 32 << 10;
inline constexpr size_t eager_budget = 256 << 10;
inline constexpr size_t chunk_bytes = 128 << 10;

// What an eager message takes from the budget, with the receiver's bookkeeping.
constexpr size_t eager_cost(size_t bytes) { return bytes + 128; }

struct Envelope {
  uint64_t tag = 0;
  size_t count = 0;
  tutti_dtype dtype = TUTTI_UINT8;
  std::string_view label;
  std::span<const std::byte> data;  // Only in an eager packet.
  bool is_on_device = false;

  // Throws unless the bytes are an envelope of that kind. The result points into them.
  static Envelope read(Packet packet, std::span<const std::byte> bytes);
  [[nodiscard]] size_t size() const;
  void write(std::byte* out) const;
};

Failure malformed_packet();

}  // namespace tutti
