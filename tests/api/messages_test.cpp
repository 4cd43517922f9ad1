// Sends, receives and probes, and batches of operations.
#include <catch2/catch.hpp>
#include <deque>

#include "tests/support/messages.hpp"

namespace tutti::testing {
namespace {

constexpr size_t small = 24;
constexpr size_t large = 3 << 20;  // too large to be sent eagerly

void run_on_each_transport(int size, const RankFunction& body) {
  for (const JobOptions& job : on_each_transport(size)) run(job, body);
}

TEST_CASE("each rank sends right and receives from the left, even ranks sending first", "[slow]") {
  run_on_each_transport(4, [](Rank& me) {
    const int right = (me.rank + 1) % me.size;
    const int left = (me.rank + me.size - 1) % me.size;
    for (tutti_dtype dtype : all_dtypes) {
      for (size_t count : {0, 7, 10, 1024, sanitized ? 1 << 15 : 1 << 20}) {
        const Buffer in(count * element_size(dtype), Memory::fenced);
        const Buffer out(count * element_size(dtype), Memory::heap, 1);
        fill(in.bytes(), random_bytes(me.rank + count));
        for (int turn : {0, 1}) {
          RANK_OK(turn == me.rank % 2
                      ? tutti_send(me.comm, in.data(), count, dtype, right, 0, nullptr, nullptr)
                      : tutti_recv(me.comm, out.data(), count, dtype, left, 0, nullptr, nullptr));
        }
        RANK_CHECK(holds(out.bytes(), random_bytes(left + count)) && out.guards_intact());
      }
    }
  });
}

TEST_CASE("every rank posts sends to all, itself included, before any receive") {
  run_on_each_transport(3, [](Rank& me) {
    for (size_t size : {size_t{1}, size_t{5000}, size_t{70'000}, large}) {
      const Memory memory = me.rank == 0 ? Memory::mapped : Memory::heap;
      std::deque<Send> sends;
      for (int peer = 0; peer < me.size; ++peer) {
        sends.emplace_back(me, Message{peer, 0, size, 10 * me.rank + peer, memory});
      }
      for (int peer = 0; peer < me.size; ++peer) {
        receive(me, {peer, 0, size, 10 * peer + me.rank, memory});
      }
      for (Send& posted : sends) RANK_OK(posted.finish());
    }
  });
}

TEST_CASE("two ranks swap 64 MiB, each sending first", "[slow]") {
  run_on_each_transport(2, [](Rank& me) {
    const Message message{1 - me.rank, 0, sanitized ? large : 64 << 20};
    Send posted(me, message);
    receive(me, message);
    RANK_OK(posted.finish());
  });
}

TEST_CASE("messages keep their order within a tag, and tags are taken in any order") {
  run_on_each_transport(2, [](Rank& me) {
    const std::vector<uint64_t> tags{0, 1, uint64_t{1} << 32, UINT64_MAX};
    const auto message = [&](size_t tag, int index) {
      return Message{1 - me.rank, tags[tag], index % 10 == 3 ? 200'000 : small,
                     static_cast<int>(tag) * 100 + index};
    };
    std::deque<Send> sends;
    for (int index = 0; index < 40; ++index) {
      for (size_t tag = 0; tag < tags.size(); ++tag) sends.emplace_back(me, message(tag, index));
    }
    for (size_t tag = tags.size(); tag-- > 0;) {
      std::deque<Receive> receives;
      for (int index = 0; index < 40; ++index) receives.emplace_back(me, message(tag, index));
      for (; !receives.empty(); receives.pop_back()) RANK_OK(receives.back().finish());
    }
    for (Send& posted : sends) RANK_OK(posted.finish());
  });
}

TEST_CASE("a probe gives the next unclaimed message's count and type, and leaves it there") {
  run_on_each_transport(2, [](Rank& me) {
    std::vector<double> data(large / sizeof(double), me.rank == 0 ? 1.5 : 0);
    if (me.rank == 0) {
      me.await("probing");
      send(me, {1, 7, small});
      RANK_OK(tutti_send(me.comm, data.data(), data.size(), TUTTI_FLOAT64, 1, 7, nullptr, nullptr));
      return;
    }
    size_t count = 0;
    tutti_dtype dtype = TUTTI_BOOL;
    Receive claim(me, {0, 7, small});
    tutti_work* work = nullptr;
    RANK_OK(tutti_probe(me.comm, &count, &dtype, 0, 7, nullptr, &work));
    me.signal("probing");
    RANK_OK(finish(work));
    RANK_CHECK(count == data.size() && dtype == TUTTI_FLOAT64, "{} elements", count);
    RANK_OK(claim.finish());
    count = 0;
    RANK_OK(tutti_probe(me.comm, &count, &dtype, 0, 7, nullptr, nullptr));
    RANK_OK(tutti_recv(me.comm, data.data(), count, dtype, 0, 7, nullptr, nullptr));
    RANK_CHECK(data == std::vector(data.size(), 1.5));
  });
}

TEST_CASE("a large message with no receive posted blocks no other tag and no collective") {
  run_on_each_transport(2, [](Rank& me) {
    Send unclaimed(me, {1 - me.rank, 1, large});
    Send other(me, {1 - me.rank, 2, large, 2});
    receive(me, {1 - me.rank, 2, large, 2});
    RANK_OK(other.finish());
    check(me, {.count = 1000});
    receive(me, {1 - me.rank, 1, large});
    RANK_OK(unclaimed.finish());
  });
}

TEST_CASE("messages overtake a collective that still waits for a rank") {
  run_on_each_transport(2, [](Rank& me) {
    const Trial trial(me.comm, {.count = 100'000});
    tutti_work* work = nullptr;
    if (me.rank == 1) receive(me, {0, 0, large});
    RANK_OK(trial.post(&work));
    if (me.rank == 0) send(me, {1, 0, large});
    RANK_OK(finish(work));
    trial.verify();
  });
}

TEST_CASE("a send, receive or probe that times out fails alone") {
  run_on_each_transport(2, [](Rank& me) {
    const tutti_options brief{.struct_size = sizeof brief, .timeout = 0.05};
    if (me.rank == 0) {
      RANK_FAILS(Send(me, {1, 1, large, 1}, &brief).finish(), TUTTI_TIMEOUT, "rank 1");
      RANK_FAILS(Receive(me, {1, 2, small}, &brief).finish(), TUTTI_TIMEOUT, "rank 1");
      size_t count = 0;
      tutti_dtype dtype = TUTTI_BOOL;
      RANK_FAILS(tutti_probe(me.comm, &count, &dtype, 1, 2, &brief, nullptr), TUTTI_TIMEOUT);
    }
    me.meet("timed out");
    RANK_OK(tutti_comm_status(me.comm));
    check(me, {});
    // Neither the withdrawn send nor the withdrawn receive is matched later.
    if (me.rank == 0) send(me, {1, 1, large, 2});
    if (me.rank == 1) receive(me, {0, 1, large, 2});
    if (me.rank == 1) send(me, {0, 2, small, 3});
    if (me.rank == 0) receive(me, {1, 2, small, 3});
  });
}

TEST_CASE("a send that has timed out is seen by no probe, and makes no later receive a mismatch") {
  run_on_each_transport(2, [](Rank& me) {
    const tutti_options brief{.struct_size = sizeof brief, .timeout = 0.05};
    for (const bool probes : {false, true}) {
      if (me.rank == 0) RANK_FAILS(Send(me, {1, 0, large}, &brief).finish(), TUTTI_TIMEOUT);
      me.meet(fmt::format("withdrawn {}", probes));
      if (me.rank == 0) send(me, {1, 0, small});
      if (me.rank == 0) continue;
      size_t count = small;
      tutti_dtype dtype = TUTTI_BOOL;
      if (probes) RANK_OK(tutti_probe(me.comm, &count, &dtype, 0, 0, nullptr, nullptr));
      RANK_CHECK(count == small, "{} elements", count);
      receive(me, {0, 0, small});
    }
  });
}

TEST_CASE("a receive that differs from its message fails, and the message is dropped") {
  run_on_each_transport(2, [](Rank& me) {
    const tutti_options wide{.struct_size = sizeof wide, .label = "shape (2, 3)"};
    const tutti_options tall{.struct_size = sizeof tall, .label = "shape (3, 2)"};
    for (size_t size : {small, large}) {
      if (me.rank == 0) {
        for (int seed = 0; seed < 5; ++seed) RANK_OK(Send(me, {1, 0, size, seed}, &wide).finish());
        continue;
      }
      RANK_FAILS(Receive(me, {0, 0, size}, &tall).finish(), TUTTI_MISMATCH, wide.label, tall.label);
      for (size_t wrong : {size - 1, size + 1}) {
        RANK_FAILS(Receive(me, {0, 0, wrong}, &wide).finish(), TUTTI_MISMATCH, std::to_string(size),
                   std::to_string(wrong));
      }
      const Buffer out(size);
      RANK_FAILS(tutti_recv(me.comm, out.data(), size, TUTTI_BOOL, 0, 0, &wide, nullptr),
                 TUTTI_MISMATCH, "uint8", "bool");
      RANK_OK(Receive(me, {0, 0, size, 4}, &wide).finish());
    }
    check(me, {});
  });
}

TEST_CASE("a batch coalesces small allreduces, and can be filled again") {
  for (const Settings& settings : {Settings{}, Settings{{"reproducible", "1"}}}) {
    for (const JobOptions& job : on_each_transport(3, settings)) {
      run(job, [&](Rank& me) {
        tutti_batch* batch = nullptr;
        RANK_OK(tutti_batch_create(me.comm, &batch));
        for (size_t members : {100, 0, 1, 300}) {
          std::deque<Trial> trials;
          for (size_t index = 0; index < members; ++index) {
            const Call call{.count = index * 7 % 257,
                            .dtype = index % 50 < 40 ? TUTTI_FLOAT32 : TUTTI_BFLOAT16,
                            .op = index % 30 < 25 ? TUTTI_SUM : TUTTI_AVG,
                            .seed = index,
                            .rounding = !settings.empty(),
                            .factors = settings.empty() && index % 20 == 19};
            const Placement placement{.in_place = (index + me.rank) % 3 == 0, .skew = index % 4};
            RANK_OK(trials.emplace_back(me.comm, call, placement).post(nullptr, {.batch = batch}));
          }
          RANK_OK(tutti_batch_post(batch, nullptr));
          for (const Trial& trial : trials) trial.verify();
        }
        RANK_OK(tutti_batch_destroy(batch));
      });
    }
  }
}

TEST_CASE("a batch holds every operation, and its sends and receives run together") {
  run_on_each_transport(3, [](Rank& me) {
    const int right = (me.rank + 1) % me.size;
    const int left = (me.rank + me.size - 1) % me.size;
    tutti_batch* batch = nullptr;
    RANK_OK(tutti_batch_create(me.comm, &batch));
    const tutti_options options{.struct_size = sizeof options, .batch = batch};
    const Buffer in(large);
    const Buffer out(large);
    fill(in.bytes(), random_bytes(me.rank));
    RANK_OK(tutti_send(me.comm, in.data(), large, TUTTI_UINT8, right, 0, &options, nullptr));
    std::deque<Trial> trials;
    for (Operation operation : all_operations) {
      for (size_t count : {5, 40'000}) {
        RANK_OK(trials.emplace_back(me.comm, Call{operation, count}).post(nullptr, options));
      }
    }
    RANK_OK(tutti_recv(me.comm, out.data(), large, TUTTI_UINT8, left, 0, &options, nullptr));
    check(me, {.count = 9});  // nothing in the batch has been posted yet
    tutti_work* work = nullptr;
    RANK_OK(tutti_batch_post(batch, &work));
    RANK_OK(tutti_batch_destroy(batch));
    RANK_OK(finish(work));
    for (const Trial& trial : trials) trial.verify();
    RANK_CHECK(holds(out.bytes(), random_bytes(left)));
  });
}

TEST_CASE("batches whose allreduces differ are a mismatch, even if their totals agree") {
  run_on_each_transport(2, [](Rank& me) {
    tutti_batch* batch = nullptr;
    RANK_OK(tutti_batch_create(me.comm, &batch));
    const Trial first(me.comm, {.count = me.rank == 0 ? 10U : 20U});
    const Trial second(me.comm, {.count = me.rank == 0 ? 20U : 10U});
    RANK_OK(first.post(nullptr, {.batch = batch}));
    RANK_OK(second.post(nullptr, {.batch = batch}));
    RANK_FAILS(tutti_batch_post(batch, nullptr), TUTTI_MISMATCH, "rank 0", "rank 1");
    RANK_OK(tutti_batch_destroy(batch));
  });
}

}  // namespace
}  // namespace tutti::testing
