// How a rank knows that a peer has ended, and is not merely out of reach. A lifeline is an idle
// connection to a neighbour, which closes only when that neighbour ends or leaves. The last
// DeathRecord that the neighbour wrote there describes it. All of this runs on the service thread.
#pragma once

#include "lib/control/service.hpp"
#include "lib/membership/agreement.hpp"

namespace tutti {

class Lifelines {
 public:
  using Ended = std::function<void(MemberId, const DeathRecord&)>;

  // `ended` is called with a peer once it is known dead, and `broken` when a lifeline ends
  // otherwise.
  Lifelines(Service& service, const Handler& handler, Ended ended, std::function<void()> broken)
      : service_(service),
        handler_(handler),
        ended_(std::move(ended)),
        broken_(std::move(broken)) {}

  // A lifeline is late if it was dialled after init. The peer may then have contested the epoch
  // before it holds its end, so the close proves a death only if a record has come first.
  void hold(MemberId peer, ByteStream socket, bool is_late);
  // Whether the peer has no lifeline here, and is not known to have ended.
  [[nodiscard]] bool lacks(MemberId peer) const;
  // For a peer that the caller knows to have ended.
  void mark_dead(MemberId peer, const DeathRecord& death);
  // The records of the view's members.
  [[nodiscard]] std::vector<DeathRecord> deaths(const View& view) const;

  // These update this rank's own record on every lifeline.
  void publish_contested(uint32_t epoch);
  void publish_committed(const Progress& progress);
  // From now on this rank counts as ended.
  void close_all();

 private:
  struct Lifeline;
  class Reader;

  void publish();
  void publish(Lifeline& lifeline) const;

  Service& service_;
  const Handler& handler_;
  Ended ended_;
  std::function<void()> broken_;
  std::list<std::weak_ptr<Lifeline>> lifelines_;  // The service owns them, and so closes them.
  std::map<MemberId, DeathRecord> dead_;
  DeathRecord own_;
  bool is_closed_ = false;
};

}  // namespace tutti
