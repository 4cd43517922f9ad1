// A request to a rank's member: for a link, or with the sender's report. A reply holds a report
// too.
#include "lib/control/endpoint.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tutti::testing {

void fuzz(Input input) {
  const auto request = decode_checked<Request>(input);

  // The member is never opened at the service, so nothing that it posts there is run.
  static const std::shared_ptr<Service> service = Service::get({});
  Member member(*service, FlatRoster{.rank = 1, .cards = std::vector<Card>(3)}.unfold(),
                {.survive = request.nonce % 2 == 1});
  member.history().begin({}, "");
  member.history().begin({.collective = Collective::allreduce, .count = 3}, "label");

  SocketPair pair;
  member.serve(request, FrameStream(std::move(pair.near)), "key");
  member.find_goodbye(request.from);
  std::string text = request.report.past.last_call();
  if (const std::optional<Frame> frame = FrameStream(std::move(pair.far)).receive(SIZE_MAX)) {
    const Report mine = decode<Reply>(frame->body).report;
    assert(mine.status >= TUTTI_OK && mine.status <= TUTTI_SYSTEM_ERROR);
    text += mine.failure;
  }
  assert(std::ranges::none_of(text, [](unsigned char letter) { return letter < ' '; }));
}

}  // namespace tutti::testing
