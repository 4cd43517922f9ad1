// What remains at the service of a rank whose communicator went on without some ranks and was then
// destroyed. A rank that was left out, and comes late to shrink, learns so here. Otherwise it would
// take the others for dead, and go on as a second rank 0.
#pragma once

#include "lib/control/service.hpp"

namespace tutti {

class ClosedEndpoint final : public Handler {
 public:
  ClosedEndpoint(Service& service, const Roster& roster, uint32_t shrinks, SenderInfo sender)
      : service_(service),
        roster_{.id = roster.id, .key = roster.key, .rank = roster.rank},
        reply_{.report = {.shrinks = shrinks}, .sender = std::move(sender)} {
    reply_.sender.fenced = true;
  }

  [[nodiscard]] const Roster& roster() const override { return roster_; }
  void serve(const Request& request, FrameStream frames, const Key& session_key) override {
    if (request.purpose != Purpose::shrink) return Incoming{std::move(frames)}.reject();
    service_.answer(*this, std::move(frames), Frame(session_key, encode(reply_)));
  }
  void fail_here(const Failure& /*failure*/) override {}

 private:
  Service& service_;
  Roster roster_;  // Without cards, so that tutti-info passes over it.
  Reply reply_;
};

}  // namespace tutti
