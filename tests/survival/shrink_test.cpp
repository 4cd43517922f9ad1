// tutti_comm_shrink, with and without `survive`, and tutti_comm_shrink_to.
#include <catch2/catch.hpp>

#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

// Replaces the rank's communicator with the shrunk one, and uses that.
void shrink(Rank& me, int rank, int size) {
  tutti_comm* part = nullptr;
  RANK_OK(tutti_comm_shrink(me.comm, nullptr, &part));
  me.destroy();
  me.comm = part;
  RANK_CHECK(tutti_comm_rank(part) == rank && tutti_comm_size(part) == size, "not {} of {}",
             tutti_comm_rank(part), tutti_comm_size(part));
  check(me, {.operation = Operation::allgather, .count = 1000});
}

TEST_CASE("shrink renumbers the ranks that are left, again and again") {
  const bool survives = GENERATE(false, true);
  for (const JobOptions& job : as_processes(5, patient + (survives ? surviving : Settings()))) {
    run(job, [&](Rank& me) {
      if (me.rank == 0 || me.rank == 2) _exit(0);
      // Not every rank has noticed the loss, and one is late.
      if (me.rank == 1 && !survives) RANK_FAILS(barrier(me), TUTTI_PEER_LOST);
      if (me.rank == 3) sleep_for(150ms);
      shrink(me, me.rank == 1 ? 0 : me.rank - 2, 3);
      me.signal("shrunk");
      me.await("shrunk", 3);
      if (me.rank != 4) _exit(0);
      RANK_FAILS(barrier(me), survives ? TUTTI_OK : TUTTI_PEER_LOST);
      shrink(me, 0, 1);
    });
  }
}

TEST_CASE("shrink after an abort keeps all who call it, and threads may") {
  for (const JobOptions& job : on_each_transport(3, patient)) {
    run(job, [](Rank& me) {
      if (me.rank == 1) RANK_OK(tutti_comm_abort(me.comm, "this rank leaves"));
      RANK_FAILS(barrier(me), TUTTI_ABORTED);
      if (me.rank != 1) shrink(me, me.rank / 2, 2);
    });
  }
}

TEST_CASE("shrink leaves out a stopped rank, which is told so") {
  Job job({.size = 3, .settings = {{"silence", short_setting}}}, [](Rank& me) {
    me.meet("started");
    if (me.rank == 1) raise(SIGSTOP);
    me.await("stopped");
    tutti_comm* part = nullptr;
    if (me.rank == 1) {
      RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
    } else {
      RANK_OK(tutti_comm_shrink(me.comm, nullptr, &part));
      RANK_CHECK(tutti_comm_size(part) == 2);
      check(me, {}, {}, part);
      RANK_OK(tutti_comm_destroy(part));
      me.signal("shrunk");
    }
    me.meet("over");
  });
  job.await_stop(1);
  job.signal("stopped");
  job.await("shrunk", 2);
  job.resume(1);
  job.finish();
}

TEST_CASE("a rank that wakes after the others have shrunk and closed the communicator is fenced") {
  const bool survives = GENERATE(false, true);
  const bool others_have_exited = GENERATE(false, true);
  CAPTURE(survives, others_have_exited);
  const Settings settings{{"silence", short_setting}, {"survive", survives ? "1" : "0"}};
  Job job({.size = 3, .settings = settings}, [&](Rank& me) {
    me.meet("started");
    if (me.rank == 0) {
      raise(SIGSTOP);
      tutti_comm* part = nullptr;
      for (int tries = 0; tries < 2; ++tries) {
        RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
      }
      RANK_FAILS(barrier(me), TUTTI_PEER_LOST);
      return me.signal("fenced");
    }
    me.await("stopped");
    shrink(me, me.rank - 1, 2);
    me.signal("shrunk");
    if (!others_have_exited) me.await("fenced");
  });
  job.await_stop(0);
  job.signal("stopped");
  job.await("shrunk", 2);
  if (others_have_exited) CHECK(job.wait(1) + job.wait(2) == 0);
  job.resume(0);
  job.finish();
}

TEST_CASE("a rank that wakes after the others have given it up and ended does not go on alone") {
  Job job({.size = 3, .settings = {{"silence", short_setting}}}, [](Rank& me) {
    me.meet("started");
    if (me.rank != 0) return me.await("stopped"), RANK_BLAMES(barrier(me), 0, "silent");
    raise(SIGSTOP);
    tutti_comm* part = nullptr;
    RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
  });
  job.await_stop(0);
  job.signal("stopped");
  CHECK(job.wait(1) + job.wait(2) == 0);
  job.resume(0);
  job.finish();
}

TEST_CASE("a rank that was cut off while the others shrank is fenced when the network is back") {
  if (!Hosts::available()) return;
  // Either the others still answer for the old communicator, or this rank has seen the cut.
  const bool others_have_exited = GENERATE(false, true);
  const Hosts hosts(2);
  Job job(across(hosts, 2, 3, {{"silence", short_setting}}), [&](Rank& me) {
    check(me, {});
    me.signal("under way");
    me.await("cut");
    if (me.rank != 1) {
      shrink(me, me.rank / 2, 2);
      me.signal("ready");
      if (!others_have_exited) me.await("fenced");
      return;
    }
    if (others_have_exited) RANK_FAILS(barrier(me), TUTTI_PEER_LOST, "silent");
    me.signal("ready");
    me.await("mended");
    tutti_comm* part = nullptr;
    RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
    me.signal("fenced");
  });
  job.await("under way", 3);
  hosts.cut(1);
  job.signal("cut");
  job.await("ready", 3);
  if (others_have_exited) CHECK(job.wait(0) + job.wait(2) == 0);
  hosts.mend(1);
  job.signal("mended");
  job.finish();
}

// Ranks 1 and 3 are cut off from the majority. Only rank 1 waits long enough to find that out.
TEST_CASE("a cut that a rank knows of only from a peer or another communicator fences it") {
  if (!Hosts::available()) return;
  const std::string source =
      GENERATE("failure of a peer", "shrink of a peer", "other communicator");
  CAPTURE(source);
  const Hosts hosts(2);
  Job job(across(hosts, 2, 5, {{"silence", short_setting}}), [&](Rank& me) {
    tutti_comm* other = nullptr;
    RANK_OK(tutti_comm_split(me.comm, 0, 0, nullptr, &other));
    check(me, {});
    me.signal("under way");
    me.await("cut");
    if (me.rank % 2 == 0) {
      shrink(me, me.rank / 2, 3);
      _exit(0);
    }
    me.await("ended");
    if (me.rank == 1) {
      char byte = 0;
      const tutti_status status =
          source == "failure of a peer"
              ? tutti_broadcast(me.comm, &byte, &byte, 1, TUTTI_INT8, 0, nullptr, nullptr)
              : tutti_recv(source == "other communicator" ? other : me.comm, &byte, 1, TUTTI_INT8,
                           0, 0, nullptr, nullptr);
      RANK_FAILS(status, TUTTI_PEER_LOST, "silent");
    }
    me.signal("ready");
    me.await("mended");
    if (me.rank == 1 && source == "failure of a peer") _exit(0);
    tutti_comm* part = nullptr;
    RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
    _exit(0);
  });
  job.await("under way", 5);
  hosts.cut(1);
  job.signal("cut");
  CHECK(job.wait(0) + job.wait(2) + job.wait(4) == 0);
  job.signal("ended");
  job.await("ready", 2);
  hosts.mend(1);
  job.signal("mended");
  job.finish();
}

// Ranks 0 and 3 tie with the two that are cut off, and win by the lowest rank.
TEST_CASE("ranks that have exited count as dead, although the shrink finds others cut off") {
  if (!Hosts::available()) return;
  const Hosts hosts(3);
  Job job(across(hosts, 3, 6, {{"silence", short_setting}}), [&](Rank& me) {
    check(me, {});
    me.signal("under way");
    me.await("cut");
    if (me.rank % 3 != 0) _exit(0);
    me.await("ended");
    shrink(me, me.rank / 3, 2);
    _exit(0);
  });
  job.await("under way", 6);
  hosts.cut(1);
  job.signal("cut");
  CHECK(job.wait(2) + job.wait(5) == 0);
  job.signal("ended");
  job.finish();
}

TEST_CASE("a rank that was stopped and cut off until the others had ended does not go on alone") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  Job job(across(hosts, 2, 3, {{"silence", short_setting}}), [&](Rank& me) {
    me.meet("started");
    if (me.rank != 1) return me.await("cut"), shrink(me, me.rank / 2, 2);
    raise(SIGSTOP);
    tutti_comm* part = nullptr;
    RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
  });
  job.await_stop(1);
  hosts.cut(1);
  job.signal("cut");
  CHECK(job.wait(0) + job.wait(2) == 0);
  hosts.mend(1);
  job.resume(1);
  job.finish();
}

// Its kernel has only the TLS hello of the notice. The others' settings make them leave it out long
// before its own would.
TEST_CASE(
    "a rank on another host that was stopped until the others had ended does not go on alone") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  const Settings settings =
      GENERATE(Settings{{"silence", short_setting}}, Settings{{"timeout", "2"}});
  const bool in_part = settings.contains("timeout");
  JobOptions options = across(hosts, 2, 3, {});
  options.init = false;
  Job job(options, [&](Rank& me) {
    const Settings own = me.rank == 1 ? Settings() : settings;
    if (!in_part) me.settings = me.settings + own;
    RANK_OK(me.init());
    if (tutti_comm* whole = me.comm; in_part) {
      RANK_OK(tutti_comm_split(whole, 0, 0, make_config(own).get(), &me.comm));
      RANK_OK(tutti_comm_destroy(whole));
    }
    me.meet("started");
    if (me.rank != 1) return me.await("stopped"), shrink(me, me.rank / 2, 2);
    raise(SIGSTOP);
    tutti_comm* part = nullptr;
    RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_PEER_LOST, "is fenced");
  });
  job.await_stop(1);
  job.signal("stopped");
  CHECK(job.wait(0) + job.wait(2) == 0);
  job.resume(1);
  job.finish();
}

TEST_CASE("a rank that has heard from its peers since it was stopped goes on alone when they die") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  Job job(across(hosts, 2, 3, {{"silence", short_setting}}), [&](Rank& me) {
    me.meet("started");
    if (me.rank == 1) raise(SIGSTOP);
    me.await("resumed");
    check(me, {});
    me.meet("checked");
    if (me.rank != 1) _exit(0);
    RANK_FAILS(barrier(me), TUTTI_PEER_LOST);
    shrink(me, 0, 1);
  });
  job.await_stop(1);
  sleep_for(beyond_short);
  job.resume(1);
  sleep_for(beyond_short);  // The test cannot observe when the rank's probes have been answered.
  job.signal("resumed");
  job.finish();
}

TEST_CASE("a rank on another host that died before it had a link counts as dead, not as silent") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  const int victim = GENERATE(0, 1);
  const int size = GENERATE(2, 4);
  Job job(across(hosts, 2, size, patient), [&](Rank& me) {
    me.meet("started");
    if (me.rank % 2 == victim) _exit(0);
    me.await("ended");
    RANK_FAILS(barrier(me), TUTTI_PEER_LOST);
    shrink(me, me.rank / 2, size / 2);
  });
  for (int rank = victim; rank < size; rank += 2) CHECK(job.wait(rank) == 0);
  job.signal("ended");
  job.finish();
}

TEST_CASE("split and shrink refuse a change to an inherited setting, and accept the same value") {
  run({.settings = {{"transports", "shm,tcp"}}}, [](Rank& me) {
    tutti_comm* part = nullptr;
    const Settings changes{{"transports", "tcp"}, {"interface", "lo"},   {"connections", "2"},
                           {"ports", "5000"},     {"secret", "another"}, {"encryption", "0"}};
    for (const auto& [key, value] : changes) {
      const ConfigPointer config = make_config({{key, value}});
      RANK_FAILS(tutti_comm_split(me.comm, 0, 0, config.get(), &part), TUTTI_INVALID_ARGUMENT, key);
      RANK_FAILS(tutti_comm_shrink(me.comm, config.get(), &part), TUTTI_INVALID_ARGUMENT, key);
    }
    RANK_OK(tutti_comm_split(me.comm, 0, 0, make_config(me.settings).get(), &part));
    check(me, {}, {}, part);
    RANK_OK(tutti_comm_destroy(part));
  });
}

TEST_CASE("shrink names a running rank that does not call it") {
  run({.size = 2, .settings = {{"timeout", short_setting}}}, [](Rank& me) {
    tutti_comm* part = nullptr;
    if (me.rank == 0) {
      RANK_FAILS(tutti_comm_shrink(me.comm, nullptr, &part), TUTTI_TIMEOUT, "rank 1 (",
                 "has not called it");
    }
    me.meet("over");
  });
}

tutti_status shrink_to(const Rank& me, const std::vector<int>& ranks) {
  tutti_comm* part = nullptr;
  const tutti_status status =
      tutti_comm_shrink_to(me.comm, ranks.data(), int(ranks.size()), nullptr, &part);
  if (status != TUTTI_OK) return status;
  RANK_CHECK(tutti_comm_size(part) == std::ssize(ranks) && ranks[tutti_comm_rank(part)] == me.rank);
  check(me, {.operation = Operation::allgather, .count = 1000}, {}, part);
  return tutti_comm_destroy(part);
}

TEST_CASE("shrink_to makes parts in any order, again and again, before and after a failure") {
  for (const JobOptions& job : on_each_transport(4, patient)) {
    run(job, [](Rank& me) {
      const std::vector pair{me.rank % 2 + 2, me.rank % 2};
      for (int turn = 0; turn < 2; ++turn) RANK_OK(shrink_to(me, pair));
      check(me, {});
      me.meet("used");
      if (me.rank == 1) RANK_OK(tutti_comm_abort(me.comm, "this rank leaves"));
      RANK_FAILS(barrier(me), TUTTI_ABORTED);
      if (me.rank != 1) RANK_OK(shrink_to(me, {3, 0, 2}));
    });
  }
}

TEST_CASE("shrink_to names a member that does not call it or is gone, and can be tried again") {
  run({.size = 3, .settings = {{"timeout", short_setting}}}, [](Rank& me) {
    if (me.rank == 0) RANK_FAILS(shrink_to(me, {0, 1}), TUTTI_TIMEOUT, "rank 1 (", "not called it");
    me.meet("timed out");
    if (me.rank == 2) _exit(0);
    RANK_FAILS(barrier(me), TUTTI_PEER_LOST);
    if (me.rank == 0) RANK_FAILS(shrink_to(me, {0, 2}), TUTTI_PEER_LOST, "rank 2 (", "gone");
    me.signal("told");
    me.await("told", 2);
    RANK_OK(shrink_to(me, {0, 1}));
  });
}

TEST_CASE("shrink_to refuses a bad list, and a communicator that survives") {
  run({.settings = surviving}, [](Rank& me) {
    RANK_FAILS(shrink_to(me, {}), TUTTI_INVALID_ARGUMENT, "count");
    RANK_FAILS(shrink_to(me, {me.rank, 2}), TUTTI_INVALID_ARGUMENT, "ranks has 2");
    RANK_FAILS(shrink_to(me, {me.rank, me.rank}), TUTTI_INVALID_ARGUMENT, "twice");
    RANK_FAILS(shrink_to(me, {1 - me.rank}), TUTTI_INVALID_ARGUMENT, "the calling rank");
    RANK_FAILS(shrink_to(me, {0, 1}), TUTTI_UNSUPPORTED, "survive");
  });
}

}  // namespace
}  // namespace tutti::testing
