// How a rank knows that a peer has ended, and is not merely out of reach. It holds an idle
// connection to each of its neighbours, which only the peer's end or its leaving closes. What the
// peer has written there before is its last words. All of this runs on the service thread.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>

#include "lib/agreement/agreement.hpp"
#include "lib/control/service.hpp"

namespace tutti {

class Lifelines {
 public:
  // `ended` is called with a peer once it has an obituary.
  Lifelines(Service& service, const Desk& desk, std::function<void(Seat)> ended)
      : service_(service), desk_(desk), ended_(std::move(ended)) {}

  void hold(Seat peer, Stream socket);
  [[nodiscard]] bool holds(Seat peer) const;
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

  Service& service_;
  const Desk& desk_;
  std::function<void(Seat)> ended_;
  std::list<std::weak_ptr<Cord>> cords_;  // The service owns them, and so closes them.
  std::map<std::pair<int, uint64_t>, Obituary> dead_;
  Obituary own_;
  bool has_let_go_ = false;
};

}  // namespace tutti
