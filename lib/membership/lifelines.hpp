// How a rank knows that a peer has ended, and is not merely out of reach. It holds an idle
// connection to each of its neighbours, which only the peer's end or its leaving closes. What the
// peer has written there before is its last words. All of this runs on the service thread.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>

#include "lib/membership/agreement.hpp"
#include "lib/control/service.hpp"

namespace tutti {

class Lifelines {
 public:
  using Ended = std::function<void(Seat, const Obituary&)>;

  // `ended` is called with a peer once it has an obituary, and `broken` when a lifeline was reset.
  Lifelines(Service& service, const Desk& desk, Ended ended, std::function<void()> broken)
      : service_(service), desk_(desk), ended_(std::move(ended)), broken_(std::move(broken)) {}

  void hold(Seat peer, Stream socket);
  // Whether the peer is neither held nor known to have ended.
  [[nodiscard]] bool lacks(Seat peer) const;
  // For a peer that the caller knows to have ended.
  void bury(Seat peer, const Obituary& obituary);
  // Those of the view's members.
  [[nodiscard]] std::vector<Obituary> obituaries(const View& view) const;

  // This rank's own last words, as they stand.
  void say_contested(uint32_t epoch);
  void say_committed(uint64_t committed);
  // From now on this rank counts as ended.
  void let_go();

 private:
  struct Cord;
  class Vigil;

  void say();
  void say(Cord& cord) const;

  Service& service_;
  const Desk& desk_;
  Ended ended_;
  std::function<void()> broken_;
  std::list<std::weak_ptr<Cord>> cords_;  // The service owns them, and so closes them.
  std::map<std::pair<int, uint64_t>, Obituary> dead_;
  Obituary own_;
  bool has_let_go_ = false;
};

}  // namespace tutti
