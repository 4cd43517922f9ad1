// Ranks that are stopped, or cut off by the network, and so may still be alive.
#include <catch2/catch.hpp>

#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

const Settings impatient = surviving + Settings{{"timeout", "inf"}, {"silence", short_setting}};

TEST_CASE("a stopped rank is left out, and is fenced when it wakes") {
  const bool others_have_ended = GENERATE(false, true);
  JobOptions options{.size = 3, .settings = impatient};
  options.settings["transports"] = others_have_ended ? "tcp" : "shm";
  const Placement mapped{true, Memory::mapped, Memory::mapped};
  const Call large{.count = 1'000'000};
  Job job(options, [&](Rank& me) {
    take_part(me, large, mapped);
    if (me.rank == 0) {
      const Trial trial(me.comm, large, mapped);
      tutti_work* work = nullptr;
      RANK_OK(trial.post(&work));
      raise(SIGSTOP);
      RANK_FAILS(finish(work), TUTTI_PEER_LOST, "rank 0", "is fenced");
      RANK_OK(tutti_comm_abort(me.comm, "this must not reach the others"));
      tutti_comm* part = nullptr;
      RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
      return me.signal("fenced");
    }
    me.await("stopped");
    RANK_MASK(take_part(me, large, mapped), all_but(3, {0}));
    me.signal("went on");
    for (int32_t enough = others_have_ended ? 1 : 0; enough == 0;) {
      enough = me.board.count("fenced");
      RANK_MASK(take_part(me, large, mapped), all_but(3, {0}));
      RANK_OK(tutti_broadcast(me.comm, &enough, &enough, 1, TUTTI_INT32, 1, nullptr, nullptr));
    }
  });
  job.await_stop(0);
  job.signal("stopped");
  job.await("went on", 2);
  if (others_have_ended) CHECK(job.wait(1) + job.wait(2) == 0);
  job.resume(0);
  job.finish();
}

TEST_CASE("a rank that resumes in time is not left out") {
  Job job({.size = 3, .settings = surviving + patient}, [](Rank& me) {
    if (me.rank == 1) raise(SIGSTOP);
    if (me.rank == 2) _exit(0);
    RANK_MASK(take_part(me), all_but(3, {2}));
  });
  job.await_stop(1);
  sleep_for(500ms);
  job.resume(1);
  job.finish();
}

TEST_CASE("a timeout during an agreement names the rank that keeps silent") {
  Job job({.size = 3, .settings = surviving + patient}, [](Rank& me) {
    take_part(me);
    me.meet("linked");
    if (me.rank == 1) raise(SIGSTOP);
    if (me.rank != 0) _exit(0);
    me.await("ready");
    RANK_FAILS(attempt(me, {}, {}, {.timeout = 0.5}), TUTTI_TIMEOUT, "rank 1 (", "does not answer");
    _exit(0);
  });
  job.await_stop(1);
  job.wait(2);
  job.signal("ready");
  CHECK(job.wait(0) == 0);
}

struct NetworkPartition {
  int size;  // Rank r is on host r % 2.
  std::vector<int> killed;
  int winning_host;
};

TEST_CASE("in a network partition, only the side with the majority goes on") {
  if (!Hosts::available()) return;
  // The cases: a majority; a tie, which the side with the lowest rank wins; and two with dead
  // ranks, which do not count against a majority.
  const NetworkPartition network =
      GENERATE(NetworkPartition{5, {}, 0}, NetworkPartition{4, {}, 0},
               NetworkPartition{7, {0, 2}, 1}, NetworkPartition{5, {0}, 1});
  CAPTURE(network.size, network.killed);
  const Hosts hosts(2);
  Job job(across(hosts, 2, network.size, impatient), [&](Rank& me) {
    take_part(me);
    me.signal("under way");
    me.await("cut");
    if (me.rank % 2 != network.winning_host) {
      return RANK_FAILS(attempt(me, {}), TUTTI_PEER_LOST, "is fenced", "majority");
    }
    Mask side(me.size);
    for (int rank = network.winning_host; rank < me.size; rank += 2) side[rank] = 1;
    RANK_MASK(take_part(me), side);
  });
  job.await("under way", network.size);
  for (const int rank : network.killed) job.kill(rank), job.wait(rank);
  sleep_for(100ms);  // Lets the killed ranks' connections close on the other host too.
  hosts.cut(1);
  job.signal("cut");
  job.finish();
}

TEST_CASE("a rank whose network comes back during its shrink votes out no rank that is late") {
  if (!Hosts::available()) return;
  const Hosts hosts(3);
  Job job(across(hosts, 3, 3, {{"timeout", "inf"}, {"silence", "1.5"}}), [&](Rank& me) {
    me.signal("under way");
    me.await(me.rank == 2 ? "cut" : "mended");
    if (me.rank == 1) sleep_for(2500ms);
    tutti_comm* part = nullptr;
    const tutti_status status = tutti_comm_shrink(me.comm, nullptr, &part);
    // On a slow machine rank 2 may have given up by then.
    if (me.rank == 2 && status == TUTTI_PEER_LOST) return;
    RANK_OK(status);
    check(me, {}, {}, part);
    RANK_OK(tutti_comm_destroy(part));
  });
  job.await("under way", 3);
  hosts.cut(2);
  job.signal("cut");
  sleep_for(4s);  // Rank 2 has found both silent, and has given up on its lifelines.
  hosts.mend(2);
  job.signal("mended");
  job.finish();
}

TEST_CASE("ranks on another host are known to be dead by their connections, not by a refusal") {
  if (!Hosts::available()) return;
  const bool refused = GENERATE(false, true);
  const Hosts hosts(2);
  Job job(across(hosts, 2, 3, impatient), [&](Rank& me) {
    take_part(me);
    me.signal("under way");
    me.await("ready");
    if (me.rank != 1) return RANK_MASK(take_part(me), all_but(3, {1}));
    if (!refused) return RANK_MASK(take_part(me), all_but(3, {0, 2}));
    RANK_FAILS(attempt(me, {}), TUTTI_PEER_LOST, "majority", "rank 0, rank 2");
  });
  job.await("under way", 3);
  for (const int host : {0, 1}) {
    if (!refused) job.kill(2 * host), job.wait(2 * host);
    if (!refused) continue;
    hosts.run(
        host,
        "nft 'add table inet wall; add chain inet wall in { type filter hook input priority "
        "0; }; add rule inet wall in iifname eth0 tcp flags & rst == 0 reject with tcp reset'");
  }
  job.signal("ready");
  job.finish();
}

}  // namespace
}  // namespace tutti::testing
