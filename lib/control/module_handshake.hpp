// Sets up one link of a module's over a socket, in three rounds: the ends swap addresses, join, and
// test the path. In each round both ends report how it went before either acts on that. So they
// reach the same result, and leave nothing unread on the socket, which the next transport can use.
#pragma once

#include <functional>

#include "lib/control/frame_stream.hpp"
#include "lib/os/background_call.hpp"

namespace tutti {

class ModuleHandshake {
 public:
  using Connect = std::function<std::unique_ptr<TransportLink>()>;

  // The handshake holds the socket until it has a result. The test of the path may take `timeout`
  // seconds. `who` names this end in errors.
  ModuleHandshake(ByteStream& socket, Connect connect, double timeout, std::string who);

  [[nodiscard]] pollfd entry() const { return {events_.get(), POLLIN, 0}; }
  // Call at first, when the entry fires, and every so often. Returns true when there is a result.
  // Throws TUTTI_PEER_LOST if the socket closes.
  bool advance(double time);

  // The result: a link, or else null and a problem.
  std::unique_ptr<TransportLink> take_link() { return std::move(link_); }
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  enum class Round : uint8_t { address, join, test };

  struct RoundResult {
    bool is_good = false;
    std::string text;  // The address in the first round, or why a round went badly.

    auto fields() { return std::tie(is_good, text); }
  };

  // What the thread of a join shares with the handshake, which may end before it.
  struct Joining {
    std::unique_ptr<TransportLink> link;
    Doorbell done;
  };

  std::optional<RoundResult> do_round(double time);
  bool join();
  void abandon_join();
  bool test_path();
  void wait_for(std::span<const pollfd> entries);

  ByteStream& socket_;
  Connect connect_;
  double timeout_;
  std::string who_;
  Descriptor events_;  // An epoll, which makes one entry of the socket and the link's entries.
  std::vector<int> watched_;
  FrameStream frames_{{}};

  Round round_ = Round::address;
  std::optional<RoundResult> mine_;
  std::optional<RoundResult> theirs_;
  std::string peer_address_;
  bool armed_ = false;
  double deadline_ = 0;
  size_t samples_sent_ = 0;
  size_t samples_received_ = 0;

  std::unique_ptr<TransportLink> link_;
  std::optional<BackgroundCall<bool>> join_call_;
  std::shared_ptr<Joining> joining_;
  std::string problem_;
};

}  // namespace tutti
