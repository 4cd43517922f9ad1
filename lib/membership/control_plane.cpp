#include "lib/membership/control_plane.hpp"

namespace tutti {
namespace {

// Answers for a destroyed communicator that had gone on without some ranks. A rank that was left
// out, and calls shrink late, learns so here. Otherwise it would take the others for dead, and go
// on as a second rank 0.
class ClosedEndpoint final : public Handler {
 public:
  explicit ClosedEndpoint(const ControlPlane& control)
      : service_(control.service),
        roster_{.id = control.roster().id, .key = control.roster().key, .rank = control.rank},
        reply_{.report = {.shrinks = control.shrinks}, .sender = control.endpoint.sender()} {
    reply_.sender.fenced = true;
  }

  [[nodiscard]] const Roster& roster() const override { return roster_; }
  void serve(const Request& request, Incoming incoming) override {
    if (request.purpose != Purpose::shrink) return incoming.reject();
    service_.reply(*this, std::move(incoming), encode(reply_));
  }
  void on_error(const Failure& /*error*/) override {}

 private:
  Service& service_;
  Roster roster_;  // It has no cards, so tutti-info skips it.
  Reply reply_;
};

}  // namespace

std::shared_ptr<ControlPlane> ControlPlane::open(Service& service, Roster roster, Settings settings,
                                                 const SenderInfo& sender) {
  const auto made = std::make_shared<ControlPlane>(service, std::move(roster), std::move(settings));
  if (made->settings.survive)
    made->membership = std::make_unique<Membership>(made->endpoint, sender);
  service.open({made, &made->endpoint});
  std::shared_ptr<ControlPlane> handle(made.get(), [made](ControlPlane* control) {
    if (!control->is_closed) control->service.close(control->endpoint);
  });
  made->endpoint.reachability.watch_for_stops();
  return handle;
}

void ControlPlane::close() {
  const bool has_gone_on = shrinks > 0 || (membership && membership->epoch() > 0);
  service.close(endpoint, has_gone_on ? std::make_shared<ClosedEndpoint>(*this) : nullptr);
  is_closed = true;
}

}  // namespace tutti
