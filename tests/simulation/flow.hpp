// The sends, receives and probes with one sender, one receiver and one tag, and the judgement of
// their outcomes.
#pragma once

#include <deque>

#include "lib/engine/operation.hpp"
#include "tests/simulation/pattern.hpp"

namespace tutti::simulation {

// What a receive has to agree on with its send.
struct Contents {
  size_t count = 0;
  tutti_dtype dtype = TUTTI_UINT8;
  std::string_view label;

  bool operator==(const Contents&) const = default;
};

// One send, receive or probe.
class Request : public Transfer {
 public:
  // Gives it a buffer, just before it is posted.
  void begin(uint64_t key);
  // Takes the buffer away at once, as a caller may.
  void end(tutti_status outcome);

  [[nodiscard]] bool is_pending() const { return is_posted_ && !status; }
  // Because of a link or a rank.
  [[nodiscard]] bool has_failed() const {
    return status == TUTTI_PEER_LOST || status == TUTTI_SYSTEM_ERROR;
  }
  [[nodiscard]] Contents contents() const { return {block.count, dtype, label}; }
  // Of a probe that has succeeded. It learns nothing of the label.
  [[nodiscard]] Contents found() const { return {found_count_, found_dtype_}; }
  // Whether this receive or probe may have ended as it did because of `send`.
  [[nodiscard]] bool is_explained_by(const Request& send) const;

  int rank = 0;
  std::optional<tutti_status> status;

 private:
  bool is_posted_ = false;
  std::vector<std::byte> memory_;
  uint64_t key_ = 0;  // A send's bytes are the noise of this key.
  size_t found_count_ = 0;
  tutti_dtype found_dtype_ = TUTTI_UINT8;
};

struct Flow {
  // Each send that did not time out met one receive, in the order of posting, which got its bytes
  // or failed. If a rank has died, the last ones may be missing.
  void verify(bool has_both_ends) const;
  // Whether a send waits, although a receive is waiting too or has its message already.
  [[nodiscard]] bool is_stuck() const;

  int from;
  int to;
  uint64_t tag;
  Contents usual;
  std::deque<Request> sends;  // In the order of posting, as is the next.
  std::deque<Request> receives;
};

}  // namespace tutti::simulation
