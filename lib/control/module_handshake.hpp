// Sets up one link of a module's over a socket, in three rounds: the ends swap addresses, join, and
// test the path. In each round both say how it went before either acts on it. So they always reach
// the same verdict, and leave nothing unread on the socket, which the next transport can then use.
#pragma once

#include <tutti/module.hpp>

#include "lib/os/descriptor.hpp"

namespace tutti {

class ModuleHandshake {
 public:
  using Opener = std::function<std::unique_ptr<ModuleLink>()>;

  // The test of the path may take `timeout` seconds. `who` names this end to both.
  ModuleHandshake(int socket, Opener open, double timeout, std::string who);

  [[nodiscard]] pollfd entry() const { return {events_.get(), POLLIN, 0}; }
  // Call at first, when the entry fires, and every so often. Returns true when there is a verdict.
  // Throws TUTTI_PEER_LOST if the socket closes.
  bool advance(double time);

  // The link, or else null and why.
  std::unique_ptr<Link> take_link() { return std::move(link_); }
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  enum class Round : uint8_t { address, join, test };

  // Its text is an address in the first round, and says why if the round went badly.
  struct Note {
    bool good;
    std::string text;
  };

  std::optional<Note> take_own_turn(double time);
  bool test_path();
  void write(const Note& note);
  std::optional<Note> read();
  void wait_for(std::span<const pollfd> entries);

  int socket_;
  Opener open_;
  double timeout_;
  std::string who_;
  Descriptor events_;  // An epoll, which makes one entry of the socket and the link's entries.
  std::vector<int> watched_;

  Round round_ = Round::address;
  std::optional<Note> mine_;
  std::optional<Note> theirs_;
  std::string unwritten_;
  std::string partly_read_;
  std::string peer_address_;
  bool armed_ = false;
  double deadline_ = 0;
  size_t samples_sent_ = 0;
  size_t samples_received_ = 0;

  std::unique_ptr<ModuleLink> link_;
  std::string problem_;
};

}  // namespace tutti
