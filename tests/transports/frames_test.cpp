// The longest control messages. One that does not fit in a frame makes a live rank look silent.
#include <catch2/catch.hpp>
#include <future>

#include "lib/control/rpc_client.hpp"
#include "lib/membership/membership.hpp"
#include "tests/support/job.hpp"

namespace tutti {
namespace {

constexpr size_t longest_card_bytes = 4 << 10;
constexpr size_t most_replacements = 8;

Report longest_report() {
  History history(Traffic::collective);
  const std::string label(TUTTI_LABEL_MAX, 'x');
  for (uint64_t count = 0; count < 1000; ++count) history.begin({.count = count}, label);
  // A failure has up to 4000 bytes. The rest stands for the waits that a report lists.
  return {.history = history.snapshot(), .failure = std::string(4000 + (4 << 10), 'x')};
}

View longest_view() {
  View view = View::first(max_surviving_ranks);
  view.replacements.assign(most_replacements, {.card = Bytes(longest_card_bytes)});
  return view;
}

Reply longest_reply() {
  PaxosReply paxos{.proposal = longest_view()};
  paxos.voter.dead.resize(max_surviving_ranks);
  paxos.voter.candidates.assign(max_surviving_ranks, {.card = Bytes(longest_card_bytes)});
  paxos.silent.resize(max_surviving_ranks);
  return {true, longest_report(), {longest_view()}, encode(paxos)};
}

class WordyHandler final : public Handler {
 public:
  WordyHandler(Service& service, int rank, const Card& card)
      : service_(service), roster_(FlatRoster{1, "key", "", rank, {card, card}}.unfold()) {}

  [[nodiscard]] const Roster& roster() const override { return roster_; }
  [[nodiscard]] SenderInfo sender() const override { return {longest_view()}; }
  void serve(const Request& /*request*/, Incoming incoming) override {
    service_.reply(*this, std::move(incoming), encode(longest_reply()));
  }
  void on_error(const Failure& failure) override { RANK_CHECK(false, "{}", failure.what()); }

 private:
  Service& service_;
  Roster roster_;
};

TEST_CASE("the longest request gets the longest reply") {
  testing::run({.size = 1, .init = false}, [](testing::Rank&) {
    Service service({});
    const auto listener = service.listen(Address::loopback(0), {});
    const Card card{.addresses = {listener->address}};
    const auto asker = std::make_shared<WordyHandler>(service, 0, card);
    const auto asked = std::make_shared<WordyHandler>(service, 1, card);
    service.open(asker);
    service.open(asked);
    RpcClient rpc_client(service, *asker);
    std::promise<RpcResult> outcome;
    const Request request{.report = longest_report(),
                          .payload = encode(PaxosRequest{.proposal = longest_view()})};
    rpc_client.send(1, request, 60, [&](RpcResult its) { outcome.set_value(std::move(its)); });
    const RpcResult got = outcome.get_future().get();
    RANK_CHECK(got.kind == RpcResult::Kind::answered, "{}", got.attempts);
    RANK_CHECK(got.reply.payload == longest_reply().payload);
    service.close(*asker);
    service.close(*asked);
  });
}

}  // namespace
}  // namespace tutti
