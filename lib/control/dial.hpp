// Sends one request to a peer that has several addresses. It tries each address in turn, round
// after round, until an answer comes that has the right MAC. It never blocks. A connection that may
// leave the host gets TLS, whatever the peer says.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lib/control/frame_stream.hpp"

namespace tutti {

struct Route {
  std::vector<Address> addresses;  // The most trusted first.
  bool proven = false;             // The first one has answered before.
  // If set, it connects in place of a socket to the first address, which is this process's own.
  std::function<ByteStream()> in_process;
  bool is_remote =
      false;  // The peer is on another host, even if the way there is through loopback.
};

class Dial {
 public:
  enum class State {
    pending,
    answered,
    absent,    // Nobody listens at the first address, and no other one answered.
    rejected,  // The same, but some listener answered with another key.
  };

  Dial(Route route, const Key& key, Bytes request, size_t answer_limit);

  // Call when `entry` fires, and every so often. Throws if this process cannot open a socket, and
  // may then be called again.
  State advance(double time);
  [[nodiscard]] pollfd entry() const;

  [[nodiscard]] bool connected() const { return frames_ && frames_->has_written(); }
  // Each address, with what happened there.
  [[nodiscard]] std::string attempts() const;

  // Once answered:
  [[nodiscard]] const Bytes& answer() const { return answer_; }
  [[nodiscard]] const Address& address() const { return route_.addresses[current_]; }
  [[nodiscard]] const Key& session_key() const { return session_key_; }
  FrameStream& frames() { return *frames_; }

 private:
  static constexpr int untried = -1;

  void start(double time);
  // Returns the errno that ends the attempt, or 0 for an answer.
  std::optional<int> continue_attempt(double time);
  bool should_repeat(int error);
  [[nodiscard]] bool first_refused() const;
  [[nodiscard]] bool is_only_busy(int error) const;

  Route route_;
  Key key_;
  Frame request_;
  Key session_key_;
  size_t answer_limit_;
  std::vector<int> errors_;
  size_t current_ = 0;
  int round_ = 0;
  bool is_repeat_ = false;
  double due_ = 0;  // When to give up connecting, or to start the next round.
  std::optional<FrameStream> frames_;
  Bytes answer_;
};

}  // namespace tutti
