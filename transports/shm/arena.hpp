// Where a rank stages the bytes that it sends through shared memory. All the links of a window
// share one arena, so memory does not grow with the number of peers, and a block with many readers
// is staged once.
//
// Messages are laid end to end in one chunk; when that is full, the next is the lowest chunk that
// nobody still has to read. A rank whose peers keep up thus cycles through a few warm chunks.
#pragma once

#include <bit>
#include <tutti/transport.hpp>

#include <utility>

#include "lib/os/invariant.hpp"

namespace tutti {

class Arena : public Window {
 public:
  static constexpr size_t chunk_bytes = max_message_bytes;
  // Two successive chunks hold more than one chunk's worth, and each end may be partly used.
  static constexpr size_t chunks = 2 * window_bytes / chunk_bytes + 2;
  static constexpr size_t bytes = chunks * chunk_bytes;
  using ChunkSet = uint32_t;
  static_assert(chunks <= 32);

  class User : public TransportLink {
   public:
    using TransportLink::TransportLink;
    // The chunks that hold messages which this link's peer has not released.
    virtual ChunkSet unread_chunks() = 0;

   private:
    friend Arena;
    // The list is intrusive, since when a link first stages depends on timing, and must not
    // allocate.
    User* next_user_ = nullptr;
  };

  explicit Arena(std::shared_ptr<std::byte> memory) : memory_(std::move(memory)) {}

  void add(User& user) { user.next_user_ = std::exchange(first_user_, &user); }
  void remove(User& user) {
    User** place = &first_user_;
    while (*place != &user) place = &(*place)->next_user_;
    *place = user.next_user_;
  }

  bool has_room(size_t size) { return next_ + size <= chunk_end_ || change_chunk(); }

  std::byte* take(size_t size) {
    invariant(next_ + size <= chunk_end_, "the arena has room for a message that is staged");
    latest_ = memory_.get() + next_;
    next_ += (size + line_pair - 1) / line_pair * line_pair;
    return latest_;
  }

  [[nodiscard]] bool is_latest(const std::byte* data) const { return data == latest_; }
  [[nodiscard]] size_t latest_offset() const { return latest_ - memory_.get(); }

  // After `has_room` said no: the link whose peer is furthest behind.
  [[nodiscard]] const Link& blocked_by() const { return *blocked_by_; }

 private:
  // CPUs fetch cache lines in pairs, so two messages never share one.
  static constexpr size_t line_pair = 128;

  bool change_chunk() {
    ChunkSet unread = 0;
    int most = 0;
    for (User* user = first_user_; user != nullptr; user = user->next_user_) {
      const ChunkSet its = user->unread_chunks();
      unread |= its;
      if (std::popcount(its) > most) {
        most = std::popcount(its);
        blocked_by_ = user;
      }
    }
    const size_t chunk = std::countr_one(unread);
    if (chunk >= chunks) return false;
    next_ = chunk * chunk_bytes;
    chunk_end_ = next_ + chunk_bytes;
    return true;
  }

  std::shared_ptr<std::byte> memory_;
  User* first_user_ = nullptr;
  const User* blocked_by_ = nullptr;
  size_t next_ = 0;
  size_t chunk_end_ = chunk_bytes;
  std::byte* latest_ = nullptr;
};

}  // namespace tutti
