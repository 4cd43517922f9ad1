// Jobs of random calls whose ranks are killed at random moments, and sometimes replaced. RUNS and
// FIRST_SEED choose the number of runs and the first seed.
#include <catch2/catch.hpp>
#include <deque>
#include <numeric>

#include "tests/support/dice.hpp"
#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

constexpr uint64_t no_step = UINT64_MAX;

// Runs a few collectives, asynchronous or blocking. Returns each call's active mask and status, as
// text.
std::string make_calls(const Rank& me, uint64_t seed) {
  Dice shared(seed);
  Dice own(seed * 31 + me.rank);
  const bool queued = own.one_in(2);
  std::vector<Call> calls;
  std::deque<Trial> trials;
  std::vector<tutti_work*> works(1 + shared.below(3));
  for (tutti_work*& work : works) {
    Call& call = calls.emplace_back(random_call(shared, me.size, false));
    call.seed *= 2;  // An even seed lets an alltoallv be in place.
    trials.emplace_back(me.comm, call, random_placement(own));
    if (queued) RANK_OK(trials.back().post(&work));
  }
  std::string masks;
  for (size_t index = 0; index < works.size(); ++index) {
    me.note(describe(calls[index], {}));
    const tutti_status status = queued ? tutti_work_wait(works[index]) : trials[index].post();
    Mask mask = active_in(me.comm);
    if (queued) RANK_OK(tutti_work_active(works[index], mask.data()));
    RANK_OK(tutti_work_release(works[index]));
    if (status != TUTTI_OK) RANK_BLAMES(status, calls[index].root, "is the root of");
    RANK_CHECK(status == TUTTI_OK || mask[calls[index].root] == 0);
    if (status == TUTTI_OK) trials[index].verify(mask);
    trials[index].spoil();
    masks += fmt::format("{}:{} ", fmt::join(mask, ""), static_cast<int>(status));
  }
  return masks;
}

// The ranks carry a hash of all masks so far, and compare it in each step.
void keep_calling(Rank& me, uint64_t seed) {
  const bool is_new = me.settings.contains("rejoin");
  struct State {
    uint64_t step;
    uint64_t hash;
  } state{is_new ? no_step : 0, 0};
  for (bool over = false; !over;) {
    Mask admitted(me.size);
    RANK_OK(tutti_comm_admit(me.comm, admitted.data()));
    // All old members have the same state, and a replacement passes the maximum, so the minimum
    // gives that state to everyone.
    State least = state.step == no_step ? State{no_step, no_step} : state;
    RANK_OK(tutti_allreduce(me.comm, &least, &least, 2, TUTTI_UINT64, TUTTI_MIN, nullptr, nullptr));
    if (state.step == no_step) {
      state = least;
      me.signal(fmt::format("rank {} is back", me.rank));
    }
    RANK_CHECK(least.step == state.step && least.hash == state.hash, "in step {}", state.step);

    const std::string masks = make_calls(me, seed * 1'000'003 + ++state.step);
    state.hash = std::hash<std::string>()(
        fmt::format("{} {} {}", state.hash, fmt::join(admitted, ""), masks));
    int32_t enough = me.board.count("enough");
    RANK_OK(
        tutti_allreduce(me.comm, &enough, &enough, 1, TUTTI_INT32, TUTTI_MAX, nullptr, nullptr));
    over = enough != 0;
    if (state.step == 1) me.signal("under way");
  }
  const std::string last = fmt::format("{} {}", state.hash, fmt::join(active_in(me.comm), ""));
  me.signal("last", last);
  RANK_CHECK(me.await("last") == last, "{} and {}", me.await("last"), last);
}

TEST_CASE("through random kills, the survivors agree on every call and its result is right") {
  const uint64_t first = from_environment("FIRST_SEED", 0);
  for (uint64_t seed = first; seed < first + from_environment("RUNS", sanitized ? 6 : 30); ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    const int size = 3 + static_cast<int>(dice.below(6));
    const Settings settings{
        {"log", "error"},
        {"transports", seed % 2 == 0 ? "shm" : "tcp"},
        {"algorithm", dice.pick<std::string>({"auto", "auto", "ring", "tree", "halving"})}};
    Job job({.size = size, .settings = surviving + patient + settings}, [&](Rank& me) {
      std::array<char, TUTTI_TICKET_SIZE> ticket{};
      RANK_OK(tutti_comm_ticket(me.comm, ticket.data(), ticket.size()));
      me.signal(fmt::format("ticket {}", me.rank), ticket.data());
      keep_calling(me, seed);
    });
    job.await("under way", size);

    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::shuffle(ranks, std::mt19937_64(seed));
    const std::span victims = std::span(ranks).first(1 + dice.below(size - 1));
    // Some kills hit the recovery from the previous kill.
    for (const int victim : victims) {
      sleep_for(1us * dice.below(dice.one_in(2) ? 3'000 : 30'000));
      job.kill(victim);
    }
    const std::string ticket = job.await(fmt::format("ticket {}", ranks.back()));
    const std::span replaced = victims.first(dice.below(victims.size() + 1));
    for (const int rank : replaced) job.replace(rank, {{"rejoin", "1"}, {"ticket", ticket}});
    for (const int rank : replaced) job.await(fmt::format("rank {} is back", rank));
    // The last kill may hit the final call, after some ranks have already finished it.
    job.signal("enough");
    sleep_for(1us * dice.below(5'000));
    if (!replaced.empty()) job.kill(ranks.back());
    job.finish();
  }
}

}  // namespace
}  // namespace tutti::testing
