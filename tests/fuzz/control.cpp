// A request to a rank's endpoint: for a link, or with the sender's report. A reply holds a report
// too.
#include "lib/membership/control_plane.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  const auto request = decode_checked<Request>(input);

  // The control plane is never opened at the service, so nothing that it posts there is run.
  static const auto service = std::make_shared<Service>(std::span<const int>());
  ControlPlane control(*service, FlatRoster{.rank = 1, .cards = std::vector<Card>(3)}.unfold(), {});
  if (request.nonce % 2 == 1)
    control.membership = std::make_unique<Membership>(control.endpoint, SenderInfo());
  control.history.begin({}, "");
  control.history.begin({.collective = Collective::allreduce, .count = 3}, "label");

  SocketPair pair;
  control.endpoint.serve(request, {FrameStream(std::move(pair.near)), {}, "key"});
  control.endpoint.find_goodbye(request.from);
  std::string text = request.report.history.last_call();
  const std::optional<Frame> frame = FrameStream(std::move(pair.far)).receive(SIZE_MAX);
  if (frame && request.purpose != Purpose::join) {
    const Report mine = decode<Reply>(frame->body).report;
    assert(mine.status >= TUTTI_OK && mine.status <= TUTTI_SYSTEM_ERROR);
    text += mine.failure;
  }
  assert(std::ranges::none_of(text, [](unsigned char letter) { return letter < ' '; }));
}

}  // namespace tutti::testing
