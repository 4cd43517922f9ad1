// Frames on a non-blocking stream. Each has a message authentication code (MAC), which proves that
// its sender knows a key. A frame's layout never changes, so ranks can report a version mismatch.
#pragma once

#include <list>
#include <optional>

#include "lib/control/keys.hpp"
#include "lib/control/wire.hpp"
#include "lib/os/byte_stream.hpp"

namespace tutti {

struct Frame {
  Frame() = default;
  Frame(const Key& key, Bytes content);

  [[nodiscard]] bool verify(const Key& key) const;
  // The key for what follows this frame on its connection. It ties an answer to its request.
  [[nodiscard]] Key session_key(const Key& key) const;

  Mac mac{};
  Bytes body;
};

// The body of a listener's answer to plain text from another host.
inline constexpr uint32_t tls_demand = 0x534c54;

class FrameStream {
 public:
  explicit FrameStream(ByteStream stream) : stream_(std::move(stream)) {}

  void send(const Frame& frame);
  // Returns whether all has been written.
  bool flush();
  // Never reads beyond the frame, since the socket may go on to carry a link. A frame over `limit`,
  // or anything else than a frame, ends the stream.
  std::optional<Frame> receive(size_t limit);
  // Gives the stream up, with this errno.
  void end(int error) { error_ = error; }

  [[nodiscard]] bool has_written() const { return stream_.has_written(); }
  [[nodiscard]] bool ended() const { return error_.has_value(); }
  // The errno that ended the stream, or 0.
  [[nodiscard]] int error() const { return error_.value_or(0); }
  [[nodiscard]] pollfd entry() const;
  ByteStream& stream() { return stream_; }
  [[nodiscard]] const ByteStream& stream() const { return stream_; }
  // The descriptor is empty within a process.
  [[nodiscard]] const Descriptor& socket() const { return stream_.socket(); }

 private:
  struct Prefix {
    uint32_t magic;
    uint32_t length;
    Mac mac;
  };

  size_t moved(std::optional<size_t> result);

  ByteStream stream_;
  std::list<Frame> outgoing_;
  size_t written_ = 0;  // Of the first frame, with its prefix.
  Prefix prefix_{};
  size_t prefix_read_ = 0;
  Bytes body_;
  std::optional<int> error_;
};

}  // namespace tutti
