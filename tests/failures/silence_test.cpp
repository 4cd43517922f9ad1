// Ranks that are stopped, cut off, or merely late.
#include <catch2/catch.hpp>

#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

const Settings short_silence{{"silence", short_setting}};
const tutti_options short_timeout{.struct_size = sizeof(tutti_options), .timeout = short_seconds};

// Most of these tests' time is sleep, so each runs its jobs side by side.
std::vector<std::unique_ptr<Job>> start(const std::vector<JobOptions>& jobs,
                                        const RankFunction& body) {
  std::vector<std::unique_ptr<Job>> started;
  started.reserve(jobs.size());
  for (const JobOptions& options : jobs) started.push_back(std::make_unique<Job>(options, body));
  return started;
}

void run_all(const std::vector<JobOptions>& jobs, const RankFunction& body) {
  for (const auto& job : start(jobs, body)) job->finish();
}

TEST_CASE("a stopped rank that resumes in time gives the right result") {
  for (const JobOptions& options : as_processes(3, {})) {
    Job job(options, [](Rank& me) { RANK_OK(keep_reducing(me)); });
    job.await("under way", options.size);
    job.stop(1);
    sleep_for(500ms);
    job.resume(1);
    job.signal("enough");
    job.finish();
  }
}

TEST_CASE("a stopped rank is named after the silence, and hears of it when it resumes") {
  std::vector<JobOptions> jobs = as_processes(4, short_silence + Settings{{"algorithm", "ring"}});
  jobs.push_back({.size = 4, .settings = short_silence + Settings{{"single_copy", "1"}}});
  const auto started = start(jobs, [](Rank& me) {
    const Memory memory = me.rank % 2 == 0 ? Memory::heap : Memory::mapped;
    RANK_BLAMES(keep_reducing(me, {false, memory, memory}), 2, "silent", "stopped");
  });
  for (const auto& job : started) {
    job->await("under way", 4);
    job->stop(2);
  }
  for (const auto& job : started) {
    for (const int rank : {0, 1, 3}) CHECK(job->wait(rank) == 0);
    job->resume(2);
    job->finish();
  }
}

TEST_CASE("a rank that stops before its links are made is named, and not before the silence") {
  const auto jobs = start(as_processes(3, short_silence), [](Rank& me) {
    me.signal("started");
    me.await("stopped");
    const Timer timer;
    char byte = 0;
    RANK_BLAMES(tutti_recv(me.comm, &byte, 1, TUTTI_INT8, 2, 0, nullptr, nullptr), 2, "silent");
    RANK_CHECK(timer.seconds() >= short_seconds);
    me.signal("tried");
    me.await("tried", 2);
    RANK_BLAMES(barrier(me), 2, "silent");
  });
  for (const auto& job : jobs) {
    job->await("started", 3);
    job->stop(2);
    job->signal("stopped");
  }
  for (const auto& job : jobs) {
    for (const int rank : {0, 1}) CHECK(job->wait(rank) == 0);
  }
}

TEST_CASE("time for which the whole job was stopped is neither silence nor lateness") {
  const auto jobs = start(as_processes(2, short_silence), [](Rank& me) {
    check(me, {});
    me.signal("linked");
    me.await(me.rank == 0 ? "stopped" : "resumed");
    RANK_OK(attempt(me, {}, {}, short_timeout));
  });
  for (const auto& job : jobs) {
    job->await("linked", 2);
    job->stop(1);
  }
  for (const auto& job : jobs) job->signal("stopped");
  sleep_for(250ms);  // Rank 0 has now probed rank 1, and waits for the reply.
  for (const auto& job : jobs) job->stop(0);
  sleep_for(beyond_short);
  for (const auto& job : jobs) job->resume(0);
  sleep_for(100ms);
  for (const auto& job : jobs) {
    job->resume(1);
    job->signal("resumed");
  }
  for (const auto& job : jobs) job->finish();
}

TEST_CASE("neither an idle job nor a late rank is silent") {
  run_all(on_each_transport(3, short_silence), [](Rank& me) {
    check(me, {});
    sleep_for(me.rank == 1 ? 2 * beyond_short : beyond_short);
    check(me, {});
  });
}

TEST_CASE("destroy waits for a stopped peer no longer than the silence") {
  const auto jobs = start(as_processes(2, short_silence), [](Rank& me) {
    check(me, {});
    me.signal("linked");
    me.await("stopped");
  });
  for (const auto& job : jobs) {
    job->await("linked", 2);
    job->stop(1);
    job->signal("stopped");
  }
  for (const auto& job : jobs) {
    CHECK(job->wait(0) == 0);
    job->resume(1);
    job->finish();
  }
}

TEST_CASE("a host whose packets are dropped for a while gives the right result") {
  if (!Hosts::available()) return;
  const Hosts hosts(2);
  Job job(across(hosts, 2, 4, {}), [](Rank& me) { RANK_OK(keep_reducing(me)); });
  job.await("under way", 4);
  hosts.cut(1);
  sleep_for(1s);
  hosts.mend(1);
  job.signal("enough");
  job.finish();
}

TEST_CASE("a host that is cut off is named after the silence, and fails too") {
  if (!Hosts::available()) return;
  const Hosts hosts(3);
  Job job(across(hosts, 3, 3, short_silence), [](Rank& me) {
    RANK_FAILS(keep_reducing(me), TUTTI_PEER_LOST, "silent", "cannot be reached");
    RANK_CHECK((blamed_rank() == 2) == (me.rank != 2), "{}", tutti_last_error());
    RANK_CHECK(contains(tutti_last_error(), Hosts::ipv4(blamed_rank())), "{}", tutti_last_error());
  });
  job.await("under way", 3);
  hosts.cut(2);
  job.finish();
}

TEST_CASE("a timeout names the rank that never came and its last call, not those between") {
  const std::string algorithm = GENERATE("auto", "ring");
  const int short_timeout_rank = GENERATE(-1, 0);
  run_all(on_each_transport(4, {{"algorithm", algorithm}}), [&](Rank& me) {
    for (int call = 1; call < 16; ++call) check(me, {});
    check(me, {Operation::allgather, 3});
    me.meet("sixteen");
    if (me.rank == 2) me.await("timed out", 3);
    const bool has_timeout = short_timeout_rank < 0 || me.rank == short_timeout_rank;
    RANK_FAILS(attempt(me, {.count = 1000}, {}, has_timeout ? short_timeout : tutti_options{}),
               TUTTI_TIMEOUT, "call 17", "rank 2 (host", "has not arrived",
               "call 16, allgather(3 x float32)");
    me.signal("timed out");
  });
}

TEST_CASE("a call that has waited 30 s says once whom it waits for, and then succeeds", "[slow]") {
  const auto jobs = start(as_processes(2, {}), [](Rank& me) {
    if (me.rank == 1) me.await("go");
    check(me, {});
  });
  for (const auto& job : jobs) {
    for (const Timer timer; job->output(0).empty() && timer.seconds() < 60;) sleep_for(100ms);
  }
  sleep_for(500ms);
  for (const auto& job : jobs) {
    job->signal("go");
    job->finish();
    const std::string output = job->output(0);
    CHECK_THAT(output, Catch::Contains("rank 1 (host") && Catch::Contains("call 1, allreduce"));
    CHECK(std::ranges::count(output, '\n') == 1);
  }
}

}  // namespace
}  // namespace tutti::testing
