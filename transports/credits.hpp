// Flow control for links whose network has none that the reader steers. The reader counts the
// messages that it is done with, and tells the sender the low bits of that count: with its own
// messages if it has any, and otherwise in batches.
#pragma once

#include <tutti/transport.hpp>

#include <algorithm>
#include <bit>
#include <vector>

namespace tutti {

// The most messages that a sender may have uncredited on a short path.
inline constexpr uint64_t credit_messages = 64;
using Credit = uint16_t;

// The same on any path, a power of two. Messages of 4 KiB can fill a path of up to 8 MiB, and those
// of 16 KiB any path. The limit is there because a link sizes its queues when it is made.
constexpr uint64_t credit_messages_for(size_t flight_bytes) {
  return std::clamp<uint64_t>(std::bit_ceil(flight_bytes / 4096), credit_messages, 2048);
}

// The sender's side. Messages are thought of as laid end to end.
class SenderCredits {
 public:
  // `messages` is a power of two.
  SenderCredits(size_t bytes, uint64_t messages)
      : bytes_(bytes), mask_(messages - 1), ends_(messages) {}

  [[nodiscard]] bool fits(size_t size) const {
    return sent_ - credited_ <= mask_ && has_bytes_for(size);
  }
  [[nodiscard]] bool has_bytes_for(size_t size) const { return end_ + size - start_ <= bytes_; }
  void add(size_t size) { ends_[sent_++ & mask_] = end_ += size; }
  void grow_to(size_t bytes) { bytes_ = bytes; }

  // A credit that was overtaken by a later one is ignored.
  void take(Credit credit) {
    const Credit news = credit - credited_;
    if (news == 0 || news > sent_ - credited_) return;
    credited_ += news;
    start_ = ends_[(credited_ - 1) & mask_];
  }

  [[nodiscard]] uint64_t sent() const { return sent_; }
  [[nodiscard]] uint64_t credited() const { return credited_; }

 private:
  size_t bytes_;
  uint64_t mask_;
  uint64_t sent_ = 0;
  uint64_t credited_ = 0;
  uint64_t start_ = 0;
  uint64_t end_ = 0;
  std::vector<uint64_t> ends_;
};

// The reader's side. It holds back less than a quarter of the window, so the other three quarters
// must take `link_depth` messages. On a long path `window` stays that of a short one, so that what
// the reader holds back takes nothing from the bytes in flight.
class ReaderCredits {
 public:
  explicit ReaderCredits(size_t window) : batch_bytes_(window / 4) {}

  void add(size_t size, bool urgent) {
    ++count_;
    end_ += size;
    due_ |=
        urgent || count_ - told_count_ >= credit_messages / 4 || end_ - told_end_ >= batch_bytes_;
  }

  // Whether the sender has to be told now.
  [[nodiscard]] bool due() const { return due_; }
  Credit tell() {
    told_count_ = count_;
    told_end_ = end_;
    due_ = false;
    return static_cast<Credit>(count_);
  }

  [[nodiscard]] uint64_t count() const { return count_; }

 private:
  size_t batch_bytes_;
  uint64_t count_ = 0;
  uint64_t end_ = 0;
  uint64_t told_count_ = 0;
  uint64_t told_end_ = 0;
  bool due_ = false;
};

}  // namespace tutti
