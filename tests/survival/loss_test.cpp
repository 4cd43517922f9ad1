// The survivors' results after ranks have died or left.
#include <catch2/catch.hpp>

#include "tests/survival/survivors.hpp"

namespace tutti::testing {
namespace {

TEST_CASE("with nobody lost, every collective gives its usual result") {
  for (const JobOptions& job : on_each_transport(3, surviving)) {
    run(job, [](Rank& me) {
      for (const Operation operation : all_operations) {
        const Call call{.operation = operation, .count = 50'000, .root = 2};
        RANK_MASK(take_part(me, call, {.in_place = true}), Mask(3, 1));
      }
    });
  }
}

TEST_CASE("every collective goes on without the lost ranks, with every algorithm") {
  const std::vector<int> lost{0, 3};
  for (JobOptions job : with_each_algorithm(7)) {
    if (job.threads || job.settings.at("transports") == "shm,tcp" || !is_sampled()) continue;
    job.settings = job.settings + surviving + patient;
    run(job, [&](Rank& me) {
      if (me.rank == 0 || me.rank == 3) _exit(0);
      for (const Operation operation : all_operations) {
        for (const size_t count : {0, 5, 70'000}) {
          const Call call{.operation = operation,
                          .count = count,
                          .dtype = count == 5 ? TUTTI_BFLOAT16 : TUTTI_INT32,
                          .op = TUTTI_AVG,
                          .root = 4,
                          .seed = 2 * count};
          RANK_MASK(take_part(me, call, {.in_place = me.rank % 2 == 0}), all_but(7, lost));
        }
      }
    });
  }
}

TEST_CASE("one rank goes on alone when all the others have died") {
  const int last = GENERATE(0, 3);
  for (const JobOptions& job : as_processes(4, surviving + patient)) {
    run(job, [&](Rank& me) {
      if (me.rank != last) _exit(0);
      Mask alone(4);
      alone[last] = 1;
      RANK_MASK(take_part(me), alone);
      RANK_MASK(take_part(me, {.operation = Operation::allgather}), alone);
    });
  }
}

TEST_CASE("a lost root or peer fails that operation alone") {
  for (const JobOptions& job : as_processes(3, surviving + patient)) {
    run(job, [](Rank& me) {
      if (me.rank == 1) _exit(0);
      for (const Operation operation :
           {Operation::broadcast, Operation::reduce, Operation::gatherv}) {
        RANK_BLAMES(attempt(me, {.operation = operation, .root = 1}), 1, "is the root of call");
      }
      char byte = 0;
      RANK_BLAMES(tutti_send(me.comm, &byte, 1, TUTTI_INT8, 1, 0, nullptr, nullptr), 1);
      RANK_BLAMES(tutti_recv(me.comm, &byte, 1, TUTTI_INT8, 1, 0, nullptr, nullptr), 1);
      RANK_OK(me.rank == 0 ? tutti_send(me.comm, &byte, 1, TUTTI_INT8, 2, 0, nullptr, nullptr)
                           : tutti_recv(me.comm, &byte, 1, TUTTI_INT8, 0, 0, nullptr, nullptr));
      RANK_OK(tutti_comm_status(me.comm));
      RANK_MASK(take_part(me), all_but(3, {1}));
    });
  }
}

TEST_CASE("each queued work has its own mask, and a batch its last call's") {
  for (const JobOptions& job : as_processes(3, surviving + patient)) {
    run(job, [](Rank& me) {
      const Call call{.count = 100'000};
      const Trial before(me.comm, call, {.in_place = true});
      if (me.rank == 2) {
        RANK_OK(before.post());
        me.await("posted", 2);
        RANK_OK(me.destroy());
        return;
      }
      const Trial rooted(me.comm, {.operation = Operation::scatter, .root = 2});
      const Trial after(me.comm, call, {.in_place = true});
      const Trial small(me.comm, {.count = 3});
      const Trial smaller(me.comm, {.count = 2});
      std::array<tutti_work*, 4> works{};
      RANK_OK(before.post(works.data()));
      RANK_OK(rooted.post(&works[1]));
      RANK_OK(after.post(&works[2]));
      tutti_batch* batch = nullptr;
      RANK_OK(tutti_batch_create(me.comm, &batch));
      RANK_OK(small.post(nullptr, {.batch = batch}));
      RANK_OK(smaller.post(nullptr, {.batch = batch}));
      RANK_OK(tutti_batch_post(batch, &works[3]));
      RANK_OK(tutti_batch_destroy(batch));
      Mask mask(3);
      RANK_FAILS(tutti_work_active(works[2], mask.data()), TUTTI_INVALID_ARGUMENT, "not done");
      me.signal("posted");

      RANK_OK(tutti_work_wait(works[3]));
      for (size_t index = 0; index < works.size(); ++index) {
        RANK_OK(tutti_work_active(works[index], mask.data()));
        RANK_MASK(mask, index == 0 ? Mask(3, 1) : all_but(3, {2}));
        RANK_FAILS(finish(works[index]), index == 1 ? TUTTI_PEER_LOST : TUTTI_OK);
      }
      before.verify();
      for (const Trial* trial : {&after, &small, &smaller}) trial->verify(mask);
    });
  }
}

TEST_CASE("a mismatch, an abort and a timeout still fail every survivor") {
  const tutti_status status = GENERATE(TUTTI_MISMATCH, TUTTI_ABORTED, TUTTI_TIMEOUT);
  run({.size = 4, .settings = surviving + patient}, [&](Rank& me) {
    if (me.rank == 0) _exit(0);
    take_part(me);
    me.signal("without rank 0");
    me.await("without rank 0", 3);
    Call call;
    if (me.rank == 2 && status == TUTTI_MISMATCH) call.count = 2;
    if (me.rank == 2 && status == TUTTI_ABORTED) RANK_OK(tutti_comm_abort(me.comm, "enough"));
    if (me.rank == 2 && status == TUTTI_TIMEOUT) me.await("failed");
    RANK_FAILS(attempt(me, call, {}, {.timeout = status == TUTTI_TIMEOUT ? 0.2 : 0}), status,
               "rank 2");
    me.signal("failed");
  });
}

TEST_CASE("a subcommunicator has the ranks that are left, and survives losses too") {
  for (const JobOptions& job : as_processes(5, surviving + patient)) {
    run(job, [](Rank& me) {
      if (me.rank == 0) _exit(0);
      tutti_comm* part = nullptr;
      RANK_OK(tutti_comm_split(me.comm, 0, -me.rank, nullptr, &part));
      RANK_CHECK(tutti_comm_size(part) == 4 && tutti_comm_rank(part) == 4 - me.rank);
      if (me.rank == 3) _exit(0);
      RANK_MASK(take_part(me), all_but(5, {0, 3}));
      RANK_OK(me.destroy());
      me.comm = part;
      RANK_MASK(take_part(me), all_but(4, {1}));
    });
  }
}

TEST_CASE("the lowest survivor warns of a loss, once") {
  Job job({.size = 3, .settings = surviving}, [](Rank& me) {
    take_part(me);
    if (me.rank == 0) _exit(0);
    take_part(me);
  });
  job.finish();
  CHECK_THAT(job.output(1), Catch::Contains("rank 0 (") && Catch::Contains("2 of 3 ranks go on"));
  CHECK(job.output(2).empty());
}

TEST_CASE("ranks that differ in survive fail init") {
  run({.init = false}, [](Rank& me) {
    me.settings["survive"] = std::to_string(me.rank);
    RANK_FAILS(me.init(), TUTTI_MISMATCH, "survive=0", "survive=1");
  });
}

}  // namespace
}  // namespace tutti::testing
