// Ranks that disagree about a call.
#include <array>
#include <catch2/catch.hpp>

#include "tests/failures/faults.hpp"

namespace tutti::testing {
namespace {

const Placement fenced{.in = Memory::fenced, .out = Memory::fenced};

struct DescribedCall {
  Call call;
  const char* text;
};

// Rank 2's third call is `different`. A rank that needs no data from rank 2 in that call gets the
// error in its next one.
void disagree(const JobOptions& job, const DescribedCall& usual, const DescribedCall& different) {
  if (!is_sampled()) return;
  INFO(usual.text << " against " << different.text);
  REQUIRE_NOTHROW(run(job, [&](Rank& me) {
    check(me, usual.call);
    check(me, usual.call);
    me.meet("agreed");
    tutti_status status = attempt(me, me.rank == 2 ? different.call : usual.call, fenced);
    if (usual.call.operation != Operation::allreduce && status == TUTTI_OK) status = barrier(me);
    RANK_FAILS(status, TUTTI_MISMATCH, "call 3 differs", "rank 2 ", usual.text, different.text);
    RANK_FAILS(barrier(me), TUTTI_MISMATCH, "failed earlier: ", usual.text, different.text);
  }));
}

Call broadcast_of(size_t count, int root) {
  return {.operation = Operation::broadcast, .count = count, .root = root};
}

const DescribedCall allreduce{{.count = 10'000}, "allreduce(10000 x float32, sum)"};
const DescribedCall much_longer{{.count = 800'000}, "allreduce(800000 x float32, sum)"};
const DescribedCall broadcast{{Operation::broadcast, 10'000}, "broadcast(10000 x float32, root 0)"};

TEST_CASE("another count, type, operator, root or collective is a mismatch that shows both calls") {
  const std::vector<std::pair<DescribedCall, DescribedCall>> pairs{
      {allreduce, {{.count = 9998}, "allreduce(9998 x float32, sum)"}},
      {allreduce, much_longer},
      {much_longer, allreduce},
      {allreduce, {{.count = 0}, "allreduce(0 x float32, sum)"}},
      {{{.count = 0}, "allreduce(0 x float32, sum)"}, allreduce},
      {allreduce, {{.count = 10'000, .dtype = TUTTI_INT32}, "allreduce(10000 x int32, sum)"}},
      {allreduce, {{.count = 10'000, .op = TUTTI_MAX}, "allreduce(10000 x float32, max)"}},
      {allreduce, {{Operation::allgather, 10'000}, "allgather(10000 x float32)"}},
      {allreduce, {{Operation::barrier}, "barrier()"}},
      {allreduce, broadcast},
      {broadcast, {broadcast_of(10'000, 1), "(10000 x float32, root 1)"}},
      {broadcast, {broadcast_of(10'000, 2), "(10000 x float32, root 2)"}},
      {{{Operation::gather, 100}, "gather(100 x float32, root 0)"},
       {{Operation::gather, 101}, "gather(101 x float32, root 0)"}},
  };
  for (const JobOptions& job : on_each_transport(4, patient)) {
    for (const auto& [usual, different] : pairs) disagree(job, usual, different);
  }
}

TEST_CASE("a mismatch is found whatever the algorithm") {
  for (const JobOptions& job : with_each_algorithm(5)) disagree(job, allreduce, much_longer);
}

TEST_CASE("two ranks that each wait for the other as the root find the mismatch") {
  for (const JobOptions& job : on_each_transport(2, patient)) {
    run(job, [](Rank& me) {
      RANK_FAILS(attempt(me, broadcast_of(8, 1 - me.rank)), TUTTI_MISMATCH,
                 "call 1 differs: rank 0 is in broadcast(8 x float32, root 1), "
                 "rank 1 in broadcast(8 x float32, root 0)");
    });
  }
}

TEST_CASE("two ranks that each send as the root learn of it in destroy at the latest") {
  const size_t count = GENERATE(8, 4'000'000);
  for (const JobOptions& job : on_each_transport(2, patient)) {
    run(job, [&](Rank& me) {
      const tutti_status status = attempt(me, broadcast_of(count, me.rank));
      me.meet("called");
      RANK_FAILS(status != TUTTI_OK ? status : me.destroy(), TUTTI_MISMATCH, "root 0", "root 1");
    });
  }
}

TEST_CASE("a call that differs from that of a rank which has left is shown in the error too") {
  for (const JobOptions& job : on_each_transport(2, patient)) {
    run(job, [](Rank& me) {
      if (me.rank == 0) {
        check(me, {Operation::broadcast, 8});
        RANK_OK(me.destroy());
        return me.signal("left");
      }
      me.await("left");
      RANK_FAILS(attempt(me, {Operation::broadcast, 9}, fenced), TUTTI_MISMATCH,
                 "broadcast(8 x float32, root 0)", "broadcast(9 x float32, root 0)");
    });
  }
}

TEST_CASE("a mismatch is found though the root has run hundreds of calls ahead") {
  for (const JobOptions& job : on_each_transport(2, patient)) {
    run(job, [](Rank& me) {
      if (me.rank == 1) {
        sleep_for(300ms);
        RANK_FAILS(attempt(me, {Operation::broadcast, 9}, fenced), TUTTI_MISMATCH, "call 1",
                   "broadcast(9 x float32, root 0)");
        return;
      }
      tutti_status status = TUTTI_OK;
      for (size_t call = 0; call < 300 && status == TUTTI_OK; ++call) {
        status = attempt(me, {Operation::broadcast, 1 + call % 2});
      }
      RANK_FAILS(status != TUTTI_OK ? status : barrier(me), TUTTI_MISMATCH, "call 1");
    });
  }
}

TEST_CASE("the two ends of an alltoallv block must agree on its count") {
  const auto [sent, expected] = GENERATE(table<size_t, size_t>(
      {{100, 99}, {99, 100}, {0, 100}, {100, 0}, {1 << 18, 1 << 19}, {1 << 19, 1 << 18}}));
  for (const JobOptions& job : on_each_transport(2, patient)) {
    run(job, [sent = sent, expected = expected](Rank& me) {
      const Buffer buffer(me.rank == 0 ? sent : expected, Memory::fenced);
      std::array<const void*, 2> ins{};
      std::array<void*, 2> outs{};
      std::array<size_t, 2> in_counts{};
      std::array<size_t, 2> out_counts{};
      if (me.rank == 0) {
        ins[1] = buffer.data();
        in_counts[1] = sent;
      } else {
        outs[0] = buffer.data();
        out_counts[0] = expected;
      }
      const tutti_status status =
          tutti_alltoallv(me.comm, ins.data(), in_counts.data(), outs.data(), out_counts.data(),
                          TUTTI_UINT8, nullptr, nullptr);
      RANK_FAILS(me.rank == 0 && status == TUTTI_OK ? barrier(me) : status, TUTTI_MISMATCH,
                 "alltoallv", "rank 0", "rank 1");
      RANK_CHECK(buffer.guards_intact());
    });
  }
}

}  // namespace
}  // namespace tutti::testing
