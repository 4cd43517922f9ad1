// A history of the agreement that is too narrow for the simulator to hit, played message by
// message.
#include <catch2/catch.hpp>
#include <deque>

#include "lib/membership/agreement.hpp"

namespace tutti::testing {
namespace {

class ScriptedMember final : public Agreement::World {
 public:
  ScriptedMember(int own_rank, const std::vector<DeathRecord>& deaths)
      : rank(own_rank), agreement(*this, {own_rank}, View::first(5)), deaths_(deaths) {}

  void send(int to, const PaxosRequest& request) override {
    if (request.kind == PaxosRequest::Kind::accept) proposed = request.proposal;
    outbox.emplace_back(to, request);
  }
  VoterState freeze() override { return {.dead = deaths_}; }
  void contest(uint32_t epoch) override { contested = epoch + 1; }
  void install(const View& /*view*/) override {}
  void fence(Agreement::FenceCause /*why*/, const std::vector<int>& /*absent*/) override {}

  const int rank;
  Agreement agreement;
  std::deque<std::pair<int, PaxosRequest>> outbox;
  uint32_t contested = 0;
  View proposed;  // In its latest ballot that came so far.

 private:
  const std::vector<DeathRecord>& deaths_;
};

// Delivers the leader's requests to the members in `reached`; all others are silent. It stops when
// the leader has decided or, with `only_prepare`, at its first request of another kind.
void lead(ScriptedMember& leader, const std::vector<ScriptedMember*>& reached,
          bool only_prepare = false) {
  leader.agreement.request_view_change();
  for (int turn = 0; turn < 100 && leader.agreement.view().epoch == 0; ++turn) {
    if (leader.outbox.empty()) {
      leader.agreement.tick();
      continue;
    }
    const auto [to, request] = leader.outbox.front();
    if (only_prepare && request.kind != PaxosRequest::Kind::prepare) return;
    leader.outbox.pop_front();
    const auto peer = std::ranges::find(reached, to, &ScriptedMember::rank);
    if (peer == reached.end()) {
      leader.agreement.on_no_reply(to, request, Agreement::Absence::silent);
    } else {
      leader.agreement.on_reply(to, request, (*peer)->agreement.answer(request));
    }
  }
}

TEST_CASE("a ballot whose voters died after their promise does not overturn a decided view") {
  std::vector<DeathRecord> deaths;
  std::deque<ScriptedMember> members;
  for (int rank = 0; rank < 5; ++rank) members.emplace_back(rank, deaths);

  // One side of a partition has a quorum, and two of its voters die before they hear any more.
  lead(members[2], {&members[3], &members[4]}, true);
  for (const int rank : {3, 4}) deaths.push_back({rank, members[rank].contested});
  // The other side sees those deaths and decides with a lower ballot, but only its leader knows.
  lead(members[0], {&members[1]});
  REQUIRE(members[0].agreement.view().ranks() == std::vector{0, 1});
  // The partition moves.
  lead(members[2], {&members[1]});
  CHECK(members[2].proposed.ranks() == std::vector{0, 1});
}

}  // namespace
}  // namespace tutti::testing
